import pytest
from gymnasium import spaces
from torch import nn
from torch.distributions import Normal

from alf_ddp import InputError
from alf_ddp.networks.roles import make_network

BOX = spaces.Box(0, 1, (2,))


@pytest.mark.parametrize(
    ("role", "forward", "words"),
    [
        ("actor", lambda x, s: (Normal(x, 1), s), r"Normal of shape \[3, 2\].*Independent"),
        ("actor", lambda x, s: (x, s), "must output a Distribution"),
        ("critic", lambda x, s: (x[1][:, :1], s), r"shape \[3, 1\]. It must .* shape \[3\]"),
        ("value", lambda x, s: x[:, 0], "must return a pair"),
    ],
)
def test_an_output_that_does_not_fit_the_role_is_refused_by_its_setting(role, forward, words):
    class Mine(nn.Module):
        def forward(self, inputs, state):
            return forward(inputs, state)

    with pytest.raises(InputError, match=f"network of My.ctor.*{words}"):
        make_network("My.ctor", role, lambda *_: Mine(), BOX, BOX)
