"""Networks with the layers that users add: convolution, batch normalization, dropout, frozen."""

import torch
from torch import nn


class Network(nn.Module):
    def __init__(self, input_dim, output_dim, args):
        super().__init__()
        self.frozen = nn.Parameter(torch.full((input_dim,), 0.5), requires_grad=False)
        self.unused = nn.Parameter(torch.zeros(1))
        self.layers = nn.Sequential(
            nn.Unflatten(1, (1, input_dim)),
            nn.Conv1d(1, 4, kernel_size=1),
            nn.Flatten(),
            nn.BatchNorm1d(4 * input_dim),
            nn.Dropout(0.2),
            nn.Linear(4 * input_dim, output_dim),
        )

    def forward(self, inputs):
        return self.layers(inputs * self.frozen)


class Critic(Network):
    def __init__(self, obs_dim, action_dim, args):
        super().__init__(obs_dim + action_dim, 1, args)

    def forward(self, obs, action):
        return super().forward(torch.cat([obs, action], dim=1))


def install_networks(module, monkeypatch):
    for name, network_type in {"Actor": Network, "Critic": Critic, "QNetwork": Network}.items():
        if hasattr(module, name):
            monkeypatch.setattr(module, name, network_type)
