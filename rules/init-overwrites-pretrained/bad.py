import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.backbone.load_state_dict(torch.load("pretrained.pt"))
        self.head = nn.Linear(64, 3)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)  # flagged

    def forward(self, x):
        return self.head(self.backbone(x))
