"""The links between machines, and the two kinds of call that go over them."""

import collections
import copy
import types

from raybootstrap.core.findings import Failure, error
from raybootstrap.onhost.rpc.hosts import Hosts
from raybootstrap.onhost.rpc.service_calls import PATIENCE_SECONDS, REPLY_MARGIN_SECONDS, SECONDS, Unanswered
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.system.refusal import Refusal
from tests.simulation.scheduler import clock
from tests.simulation.threads import EXPECTED, Future

RESEND_SECONDS, LOGIN_SECONDS = 0.7, 10


class Network:
    def __init__(self, random):
        self._random = random
        # By sender and receiver: until when nothing gets through, and until when and by how much all is late.
        self.cut_until, self.late = collections.defaultdict(float), {}

    def carries(self, sender, receiver):
        return sender.is_on and receiver.is_on and clock.now >= self.cut_until[sender, receiver]

    def links(self, one, other):
        """Whether the two could hold a conversation."""
        return self.carries(one, other) and self.carries(other, one) and not one.is_frozen and not other.is_frozen

    def send(self, sender, receiver, deliver):
        """A message that meets a cut is lost, or is sent again later, as by TCP."""
        if sender is receiver:
            deliver()
        elif self.carries(sender, receiver):
            until, most = self.late.get((sender, receiver), (0, 0))
            clock.after(self._random.random() * (most if clock.now < until else 0.004), deliver)
        elif sender.is_on and receiver.is_on and self._random.random() < 0.6:
            clock.after(RESEND_SECONDS, lambda: self.send(sender, receiver, deliver))

    def call(self, host, find_server, work, seconds):
        """Does the work in a process on that host. Raises Unanswered, in which case it may still be done."""
        caller, reply = clock.process.host, Future()

        def reset():
            self.send(host, caller, lambda: reply.set_exception(Unanswered("the connection was closed")))

        def serve():
            server = clock.process
            try:
                settle, outcome = reply.set_result, work()
            except EXPECTED as problem:
                settle, outcome = reply.set_exception, problem
            del server.on_exit[reset]
            self.send(host, caller, lambda: settle(outcome))

        def arrive():
            if (server := find_server()) and server.is_alive:
                server.on_exit[reset] = None
                clock.spawn(server, serve)
            else:
                reset()

        self.send(caller, host, arrive)
        if not reply.wait(seconds):
            raise Unanswered("it timed out")
        return reply.result()


class ServiceClient:
    """A host's address is its name. Only nodes of one run of the cluster have the same key."""

    def __init__(self, node, address):
        self._instance, self._host = node["instance"], clock.process.host.world.hosts[address]

    @classmethod
    def of_head(cls, node):
        return cls(node, node["head"])

    @classmethod
    def call_head(cls, node, request, seconds=SECONDS):
        return cls.of_head(node).call(request, seconds)

    @classmethod
    def call_head_patiently(cls, node, request):
        deadline = clock.now + PATIENCE_SECONDS
        while True:
            try:
                return cls.call_head(node, request)
            except Unanswered:
                if clock.now > deadline:
                    raise
                clock.wait(0.5)

    def call(self, request, seconds=SECONDS):
        def answer():
            try:
                return clock.process.answer(request, seconds - REPLY_MARGIN_SECONDS)
            except OSError as problem:
                raise Refusal(str(problem)) from None

        return self._host.world.network.call(self._host, self._find_service, answer, seconds)

    def close(self):
        pass

    def _find_service(self):
        service = self._host.service
        return service if service and service.answer and self._host.node["instance"] == self._instance else None


class Inventory:
    name, notify, image, head_may_move = "lab", None, None, True

    def __init__(self, names, head):
        self.names = self.hosts = list(names)
        self.head = head

    def only(self, names):
        kept = [name for name in self.names if name in names]
        return kept and self.model_copy({"names": kept, "head": self.head if self.head in kept else kept[0]})

    def model_copy(self, update):
        other = copy.copy(self)
        vars(other).update(update)
        return other


class Fleet(Hosts):
    """The control machine's logins to the hosts. It calls the real operations there."""

    logins = types.SimpleNamespace(forget_failures=lambda: None)
    exchange = None

    def __init__(self, world, inventory):
        self._world, self._given_up = world, set()
        self.use(inventory)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def use(self, inventory):
        self.inventory, self.hosts = inventory, dict.fromkeys(inventory.names)

    def give_up_on(self, hosts):
        self._given_up = set(hosts)

    def ask_head(self, function, /, **keywords):
        return self.call(self.inventory.head, function, **keywords)

    def call(self, name, function, /, **keywords):
        host, session = self._world.hosts[name], Session({}, Inventory.name, name)
        try:
            if name in self._given_up:
                raise Unanswered("it was given up")
            if not self._world.network.links(clock.process.host, host):
                clock.wait(LOGIN_SECONDS / 2)
                raise Unanswered("no login")
            return self._world.network.call(host, lambda: host.agent, lambda: function(session, **keywords), 40)
        except (Refusal, OSError) as problem:
            raise Failure(error("host-refused", [name], f"{problem}.", "")) from None
