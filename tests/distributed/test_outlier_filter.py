import numpy as np

from sb3_paper_algos.distributed.outlier_filter import LossOutlierFilter


def test_outlier_filter_rejects_only_losses_above_threshold():
    losses = np.random.default_rng(0).exponential(size=900)
    losses[[50, 300, 400]] = 40, 40, 0
    expected = [i < 100 or loss <= losses[:i].mean() + 3 * losses[:i].std() for i, loss in enumerate(losses)]
    assert expected[50] and not expected[300]
    assert list(map(LossOutlierFilter(3.0, window=1000).accept_loss, losses)) == expected


def test_outlier_filter_adapts_to_loss_shift():
    outlier_filter = LossOutlierFilter(3.0, window=200)
    assert all(outlier_filter.accept_loss(1 + step % 2) for step in range(1000))
    accepted = [outlier_filter.accept_loss(50) for _ in range(100)]
    assert not accepted[0] and all(accepted[30:])
