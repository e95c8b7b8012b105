from torch import nn


class Finetuned(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU())  # flagged
        self.body.requires_grad_(False).eval()
        self.head = nn.Linear(16, 4)

    def forward(self, images):
        return self.head(self.body(images).mean((2, 3)))
