from torch import nn


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(8, 32)
        self.norm = nn.LayerNorm(32)
        self.head = nn.Linear(32, 4)

    def forward(self, sequence):
        state = sequence.new_zeros(len(sequence), 32)
        for step in sequence.unbind(1):
            state = self.norm(self.cell(step, state))
        return self.head(state)
