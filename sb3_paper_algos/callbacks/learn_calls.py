"""Matches the ``learn`` calls of a script that is run again with the calls that its checkpoint records."""

import dataclasses
from itertools import pairwise
from typing import Any, Literal, Self

from sb3_paper_algos.errors import InputError

# "skip": the call precedes the one that wrote the checkpoint. "restore": it wrote it. "train": it is not recorded.
CallAction = Literal["skip", "restore", "train"]


@dataclasses.dataclass
class LearnCall:
    """One ``learn`` call, in values of ``num_timesteps``. ``end_step`` is None until the call returns."""

    start_step: int
    total_steps: int
    end_step: int | None = None


@dataclasses.dataclass
class CallHistory:
    """One model's ``learn`` calls with one checkpoint directory.

    :param next_index: The index of the next call. Below ``len(calls)``, the script is repeating recorded calls.
    :param checkpoint_step: The step of the checkpoint that the history was read from.
    :param is_unknown: The checkpoint is beyond the first call's total, and does not record which call wrote it.
    """

    calls: list[LearnCall] = dataclasses.field(default_factory=list)
    checkpoint_step: int = 0
    next_index: int = 0
    is_unknown: bool = False

    @classmethod
    def from_checkpoint(cls, state: dict[str, Any], first_call: LearnCall, update_count: int) -> Self:
        """Create the history for a model that has not used the checkpoint ``state`` yet.

        :param update_count: The number of updates that the model has made.
        :raises InputError: If the model has trained further, or ``first_call`` does not match the recorded calls.
        """
        step, stored = state["step"], state.get("checkpointer")
        calls = [LearnCall(*call) for call in stored["calls"]] if stored else []
        has_same_start = bool(calls) and calls[0].start_step == first_call.start_step
        if (first_call.start_step > step and not has_same_start) or (stored and update_count > stored["updates"]):
            raise InputError(
                f"the model (num_timesteps={first_call.start_step:,}, {update_count:,} updates) has trained further "
                f"than the checkpoint at step {step:,}, and resuming would roll it back. Build a new model to resume, "
                "or pass another folder to continue with this one"
            )
        if not calls:
            return cls([first_call], step, is_unknown=first_call.total_steps < step)
        if has_same_start and (len(calls) == 1 or calls[0].total_steps == first_call.total_steps):
            return cls(calls, step)
        is_contiguous = all(earlier.end_step == later.start_step for earlier, later in pairwise(calls))
        if not is_contiguous and first_call.start_step != step:
            raise InputError(_describe_mismatch(calls, 0, first_call))
        # This one call replaces the recorded ones.
        return cls([LearnCall(first_call.start_step, calls[-1].total_steps)], step)

    @property
    def current_call(self) -> LearnCall:
        return self.calls[self.next_index - 1]

    def start_call(self, call: LearnCall) -> CallAction:
        """Record ``call``, and return its action. Raises ``InputError`` if it differs from a recorded one."""
        index, last_index, checkpoint_step = self.next_index, len(self.calls) - 1, self.checkpoint_step
        if index > last_index:
            if self.is_unknown:
                raise InputError(
                    f"the format 1 checkpoint at step {checkpoint_step:,} does not record which `learn` call wrote it, "
                    "so this call could repeat finished steps. Resume it with one call, for the overall total_timesteps"
                )
            if self.calls and self.calls[-1].end_step is None:  # that call raised, and this one replaces it
                self.calls.pop()
            self.calls.append(call)
            self.next_index = len(self.calls)
            return "train"
        recorded = self.calls[index]
        if call.start_step != recorded.start_step or (index < last_index and call.total_steps != recorded.total_steps):
            raise InputError(_describe_mismatch(self.calls, index, call))
        if index == last_index:
            # A rollout can end beyond the recorded total.
            if call.total_steps < min(checkpoint_step, recorded.total_steps):
                raise InputError(
                    f"`learn` would end at step {call.total_steps:,}, but the checkpoint is at step {checkpoint_step:,}"
                )
            self.calls[index] = call
        self.next_index += 1
        return "restore" if index == last_index else "skip"

    def get_state(self, update_count: int) -> dict[str, Any]:
        return {"calls": [dataclasses.astuple(call) for call in self.calls], "updates": update_count}


def _describe_mismatch(calls: list[LearnCall], index: int, call: LearnCall) -> str:
    return (
        f"the checkpoint was written in `learn` call {len(calls)} of a script whose call {index + 1} ran from step "
        f"{calls[index].start_step:,} to {calls[index].total_steps:,}, not from {call.start_step:,} to "
        f"{call.total_steps:,}. Repeat that script's calls, or pass another folder"
    )
