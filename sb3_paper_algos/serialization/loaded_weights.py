"""The identity of the model file that a run started from, so that two fine-tuning runs are not taken for one."""

import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import torch as th

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.serialization.baseline import BASELINE_ATTRIBUTE

CHECKSUM_ATTRIBUTE = "_loaded_weights_checksum"
_IDENTITY_KEY = "loaded weights"


def record_loaded_weights(model: Any) -> None:
    """Record the checksum of the weights that ``model`` has just read from a file, unless its run has started."""
    if vars(model).get(BASELINE_ATTRIBUTE) is None:
        checksum = model.num_timesteps % 2**32  # MFEC's policy has no parameters
        for parameter in model.policy.parameters():
            checksum = zlib.crc32(parameter.detach().cpu().flatten().view(th.uint8).numpy(), checksum)
        setattr(model, CHECKSUM_ATTRIBUTE, f"loaded weights with checksum {checksum:08x}")


def describe_loaded_weights(model: Any) -> dict[str, str]:
    """Return the entry that a checkpoint stores with its identity."""
    return {_IDENTITY_KEY: vars(model).get(CHECKSUM_ATTRIBUTE, "new weights")}


def check_loaded_weights(model: Any, identity: Mapping[str, str], is_finished: bool) -> None:
    """Report that the run of ``identity`` started from other weights than ``model`` has loaded.

    An unfinished run may still resume, because it may have overwritten the file that it started from.

    :raises InputError: If ``is_finished``, since ``learn`` would only return the other run's result.
    """
    stored, current = identity.get(_IDENTITY_KEY), vars(model).get(CHECKSUM_ATTRIBUTE)
    if stored is None or current is None or stored == current:
        return
    difference = f"started from {stored}, not from {current}"
    if is_finished:
        raise InputError(f"the checkpoint is of another run: it {difference}; use another directory")
    warnings.warn(f"The checkpoint's run {difference}. It resumes with the checkpoint's weights.", stacklevel=2)
