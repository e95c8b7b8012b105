from torch import nn

model = nn.Sequential(
    nn.Linear(20, 64),  # flagged
    nn.Dropout(0.1),
    nn.Linear(64, 3),
)
