import pytest
import torch


@pytest.mark.slow
def test_estimate_asks_the_hosts_for_their_budgets(site):
    output = site.run("ds-mps", "estimate", "1B", "--hosts", site.network.names, timeout=600).stdout
    assert "on 2 Macs" in output
    assert f"a budget of {torch.mps.recommended_max_memory() / 2**30:.1f} GiB" in output
