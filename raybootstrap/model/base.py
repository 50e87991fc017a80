from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    # Deferred, so that a command pays only for the types it uses.
    model_config = ConfigDict(frozen=True, defer_build=True)
