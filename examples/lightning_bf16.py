"""Lightning, which turns on bfloat16 autocast after the model is built. Planning waits for the first step."""

import lightning
import torch
import torch.nn.functional as F
from side_by_side import compare, gradients
from torch import nn

import checkmate_py as cm


class Tagger(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = (nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(3))
        self.net = nn.Sequential(nn.Embedding(100, 32), *layers, nn.Linear(32, 5))
        self.seen = []

    def forward(self, tokens):
        return self.net(tokens)

    def training_step(self, batch):
        loss = F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())
        self.seen.append({"loss": loss.detach()})
        return loss

    def on_after_backward(self):
        self.seen[-1]["gradients"] = gradients(self)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(planned):
    torch.manual_seed(0)
    model = Tagger()
    if planned:
        cm.optimize(model, budget="50%", time_limit=3)

    tokens = torch.randint(100, (22, 48))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(tokens, tokens % 5), batch_size=8)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, precision="bf16-mixed", devices=1, **quiet).fit(model, loader)
    return model, model.seen


if __name__ == "__main__":
    compare(train, tolerance=2e-2)
