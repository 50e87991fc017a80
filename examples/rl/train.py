"""Reinforcement learning in the shape of RL post-training: rollout workers sample, trainers learn, weights go back.

The policy learns to answer each of eight prompts with its own token.

    raybootstrap submit -f examples/rl/job.yaml
"""

import argparse
import os

import ray
import torch
import torch.distributed as dist

from raybootstrap.job import WorkerGroup

PROMPTS = TOKENS = 8


def device():
    return torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")


def new_policy():
    torch.manual_seed(0)
    return torch.nn.Embedding(PROMPTS, TOKENS).to(device())


class Rollout:
    def __init__(self):
        self.policy = new_policy()
        torch.manual_seed(1 + int(os.environ["RANK"]))

    def load(self, weights):
        self.policy.load_state_dict(weights)

    @torch.no_grad()
    def sample(self, count):
        prompts = torch.randint(PROMPTS, (count,), device=device())
        answers = torch.distributions.Categorical(logits=self.policy(prompts)).sample()
        return prompts.cpu(), answers.cpu(), (answers == prompts).float().cpu()


class Trainer:
    def __init__(self, learning_rate):
        if torch.cuda.is_available():
            torch.cuda.set_device(device())
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
        self.policy = torch.nn.parallel.DistributedDataParallel(new_policy())
        self.optimizer = torch.optim.Adam(self.policy.parameters(), learning_rate)

    def learn(self, batch):
        share = slice(dist.get_rank(), None, dist.get_world_size())
        prompts, answers, rewards = (column[share].to(device()) for column in batch)
        likelihood = torch.distributions.Categorical(logits=self.policy(prompts)).log_prob(answers)
        self.optimizer.zero_grad()
        (-(rewards - rewards.mean()) * likelihood).mean().backward()
        self.optimizer.step()

    def weights(self):
        return {name: value.cpu() for name, value in self.policy.module.state_dict().items()}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=0.3)
    options = parser.parse_args()
    # The two groups take turns on the same GPUs, as in verl's and OpenRLHF's colocated modes.
    with WorkerGroup(Trainer, [options.lr]) as trainers, WorkerGroup(Rollout, share_gpus_with=trainers) as rollouts:
        for step in range(options.steps):
            batch = [torch.cat(columns) for columns in zip(*rollouts.call("sample", 64), strict=True)]
            trainers.call("learn", ray.put(batch))
            rollouts.call("load", ray.put(trainers.call_rank(0, "weights")))
            print(f"step {step} reward {batch[2].mean():.2f}")


if __name__ == "__main__":
    main()
