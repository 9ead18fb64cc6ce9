"""ReGAT + BUTD and MCAN-small in plain, padded PyTorch: the baselines of the GPU benchmark."""

import torch
from torch import Tensor, nn

from relvqa.utils.boxes import relative_geometry


def _pool_rows(x: Tensor, scores: Tensor, padding: Tensor) -> Tensor:
    return (scores.masked_fill(padding.unsqueeze(2), -torch.inf).softmax(1) * x).sum(1)


def _make_linear(in_channels: int, out_channels: int) -> nn.Module:
    return nn.utils.parametrizations.weight_norm(nn.Linear(in_channels, out_channels), dim=None)


def _make_fc(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(_make_linear(in_channels, out_channels), nn.ReLU())


class PaddedReGAT(nn.Module):
    def __init__(self, words: int, answers: int) -> None:
        super().__init__()
        self.embedding, self.gru = nn.Embedding(words, 600), nn.GRU(600, 1024, batch_first=True)
        self.word_score = nn.Sequential(nn.Dropout(0.2), _make_linear(1024, 1024), nn.Tanh(), _make_linear(1024, 1))
        self.region, self.box = _make_fc(2048, 1024), nn.Linear(64, 16)
        self.project = nn.Sequential(nn.Dropout(0.2), _make_linear(2048, 3 * 1024))
        self.fcs = nn.ModuleList(_make_fc(1024, 1024) for _ in range(4))
        self.score = nn.Sequential(nn.Dropout(0.2), _make_linear(1024, 1))
        self.classifier = nn.Sequential(_make_fc(1024, 2048), nn.Dropout(0.5), _make_linear(2048, answers))

    def forward(self, features: Tensor, box: Tensor, no_region: Tensor, tokens: Tensor, no_word: Tensor) -> Tensor:
        states = self.gru(self.embedding(tokens))[0]
        question, x = _pool_rows(states, self.word_score(states), no_word), self.region(features)
        joined = torch.cat([x, question.unsqueeze(1).expand_as(x)], dim=2)
        query, key, value = self.project(joined).unflatten(2, (3, 16, 64)).permute(2, 0, 3, 1, 4)
        frequencies = 100 / 1000 ** (torch.arange(8, device=box.device) / 8)
        angle = (relative_geometry(box.unsqueeze(2), box.unsqueeze(1)).unsqueeze(4) * frequencies).flatten(3)
        bias = self.box(torch.cat([angle.sin(), angle.cos()], dim=3)).clamp(min=1e-6).log().permute(0, 3, 1, 2)
        bias = bias.masked_fill(no_region[:, None, None], -torch.inf).to(query.dtype).contiguous()
        x = x + nn.functional.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2).relu()
        attended = _pool_rows(x, self.score(self.fcs[0](x) * self.fcs[1](question).unsqueeze(1)), no_region)
        return self.classifier(self.fcs[2](attended) * self.fcs[3](question))


class PaddedMCAN(nn.Module):
    def __init__(self, words: int, answers: int) -> None:
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(words, 300), nn.LSTM(300, 512, batch_first=True)
        self.region = nn.Linear(2048, 512)
        self.encoders = nn.ModuleList(nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(6))
        self.decoders = nn.ModuleList(nn.TransformerDecoderLayer(512, 8, batch_first=True) for _ in range(6))
        self.scores = nn.ModuleList(
            nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Dropout(0.1), nn.Linear(512, 1)) for _ in range(2)
        )
        self.outputs = nn.ModuleList(nn.Linear(512, 1024) for _ in range(2))
        self.classifier = nn.Sequential(nn.LayerNorm(1024), nn.Linear(1024, answers))

    def forward(self, features: Tensor, box: Tensor, no_region: Tensor, tokens: Tensor, no_word: Tensor) -> Tensor:
        x, y = self.region(features), self.lstm(self.embedding(tokens))[0]
        for encoder in self.encoders:
            y = encoder(y, src_key_padding_mask=no_word)
        for decoder in self.decoders:
            x = decoder(x, y, tgt_key_padding_mask=no_region, memory_key_padding_mask=no_word)
        sides = zip((x, y), (no_region, no_word), self.scores, self.outputs, strict=True)
        return self.classifier(sum(out(_pool_rows(rows, score(rows), padding)) for rows, padding, score, out in sides))
