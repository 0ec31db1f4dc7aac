"""The learning side of a worker: pulling the master weights and pushing gradients to them."""

from typing import Any

from sb3_paper_algos.distributed.outlier_filter import LossOutlierFilter
from sb3_paper_algos.optim.optimizers import step_optimizer


class ParameterStore:
    """Access to the master weights. In this base class they are the weights of ``model.policy`` itself.

    :ivar policy_copy: The policy that acts and computes gradients, if it is not ``model.policy``.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.policy_copy: Any = None

    def pull_weights(self) -> None:
        """Copy the master weights into the network that computes gradients."""

    def push_gradients(self) -> None:
        """Apply the ``grad`` of the optimizer's parameters to the master weights."""
        step_optimizer(self._model.policy.optimizer)


class Learner:
    """Exchanges weights and gradients with ``store``, which a worker process replaces with its own kind.

    :ivar gradient_count: The gradients computed, of which the filter dropped ``outlier_count``. In the parent of worker
        processes, both are totals over the workers.
    """

    def __init__(self, store: ParameterStore) -> None:
        self.store = store
        self.outlier_filter: LossOutlierFilter | None = None
        self.gradient_count = self.outlier_count = 0

    def pull_weights(self) -> None:
        self.store.pull_weights()

    def push_gradients(self, loss: float = 0.0) -> None:
        """Push the gradients, unless ``outlier_filter`` rejects their ``loss``."""
        self.gradient_count += 1
        if self.outlier_filter is None or self.outlier_filter.accept_loss(loss):
            self.store.push_gradients()
        else:
            self.outlier_count += 1
