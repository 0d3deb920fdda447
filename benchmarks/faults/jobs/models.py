"""Small models of four kinds, each with a maker of one random sample."""

import torch
from torch import nn

CLASSES = 10
VOCABULARY = 1000


class Sequential(nn.Module):
    """Classifies tokens."""

    def __init__(self, encoder, width):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.encoder = encoder
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens):
        encoded = self.encoder(self.embedding(tokens))
        return self.head((encoded[0] if isinstance(encoded, tuple) else encoded).mean(1))


def mlp():
    hidden = [layer for _ in range(3) for layer in (nn.Linear(256, 256), nn.GELU())]
    model = nn.Sequential(*hidden, nn.AdaptiveAvgPool2d((1, 256)), nn.Flatten())
    return model.append(nn.Linear(256, CLASSES)), lambda: torch.randn(32, 256)


def conv():
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, CLASSES)),
    )
    return model, lambda: torch.randn(3, 32, 32)


def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return Sequential(encoder, 64), lambda: torch.randint(VOCABULARY, (32,))


def lstm():
    encoder = nn.LSTM(128, 128, 2, batch_first=True)
    return Sequential(encoder, 128), lambda: torch.randint(VOCABULARY, (32,))


MODELS = {build.__name__: build for build in (mlp, conv, transformer, lstm)}
