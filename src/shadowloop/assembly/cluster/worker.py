"""What runs on a Dask worker, and what makes sure that it gives the coordinator's answers."""

import pickle
from collections.abc import Callable
from functools import lru_cache
from importlib.metadata import version

from shadowloop.assembly.derived import code_version
from shadowloop.ingest.user_code import with_user_code, without_user_code
from shadowloop.records.config import Config
from shadowloop.records.errors import InputError

# A function's result in a pickle, or the reason for a refusal, or None if no share was given.
Answer = bytes | str | None


@lru_cache(maxsize=1)
def release() -> str:
    return f"shadowloop {version('shadowloop')} (code and prices {code_version()[:8]})"


def pack_config(config: Config) -> bytes:
    """Only what assembly reads: the rest has the addresses of alert channels and candidates."""
    agents = {
        name: without_user_code(agent).model_copy(update={"candidates": {}, "control": ()})
        for name, agent in config.agents.items()
    }
    bare = Config(attributes=config.attributes, prices=config.prices)
    return pickle.dumps(
        (bare.model_copy(update={"agents": agents}), config.folder, config.judgement)
    )


def task() -> Callable[[str, bytes, bytes | None], Answer]:
    """A nested function is sent by value, so that it runs where shadowloop is older or absent."""

    def assemble(expected: str, config: bytes, share: bytes | None) -> Answer:
        import distributed

        name = f"worker {distributed.get_worker().address}"
        try:
            from shadowloop.assembly.cluster import worker
        except ImportError as error:
            return f"{name} cannot import shadowloop ({error}); install {expected} there"
        if worker.release() != expected:
            return f"{name} has {worker.release()}; install {expected} there, and restart it"
        return worker.perform(name, config, share)

    return assemble


def perform(name: str, config: bytes, share: bytes | None) -> Answer:
    try:
        unpacked = _unpack_config(config)
    except InputError as error:
        return f"on {name}, {error}"
    if share is None:
        return None
    function, argument = pickle.loads(share)
    try:
        return pickle.dumps(function(argument, unpacked), pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # noqa: BLE001 (Dask would log it with the task, which holds facts)
        return f"on {name}, a task failed with {type(error).__name__}"


@lru_cache(maxsize=8)
def _unpack_config(packed: bytes) -> Config:
    config: Config
    config, folder, judgement = pickle.loads(packed)
    advice = f"give it the same files in {folder} or on its PYTHONPATH"
    try:
        config = with_user_code(config, folder) if folder else config
    except InputError as error:
        raise InputError(f"{error}; {advice}") from None
    if config.judgement != judgement:
        raise InputError(f"the code of a comparator or an assertion is not the same; {advice}")
    return config
