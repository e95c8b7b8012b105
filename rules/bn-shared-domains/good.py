import torch.nn.functional as F
from torch import nn


class TwoStages(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 16, 3, bias=False)
        self.second = nn.Conv2d(16, 16, 3, bias=False)
        self.norm = nn.BatchNorm2d(16)
        self.second_norm = nn.BatchNorm2d(16)

    def forward(self, images):
        features = F.relu(self.norm(self.first(images)))
        return F.relu(self.second_norm(self.second(F.max_pool2d(features, 4))))
