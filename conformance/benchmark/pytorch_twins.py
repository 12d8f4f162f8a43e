"""The benchmark's architectures as a PyTorch user would write them, with weights of their own.

The recurrent layers are cuDNN's, whose LSTM has no peepholes and whose GRU resets after its product. That favours
PyTorch: CNTK's own equations would need a loop in Python.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence, pad_sequence


def _convolution(inputs: int, maps: int, size: int, stride: int = 1, **options: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, maps, size, stride, size // 2, **options)


def _packed(frames: Tensor, lengths: list[int]) -> PackedSequence:
    return pack_sequence(frames.split(lengths), enforce_sorted=False)


def _padded(frames: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
    """[batch, time, ...], and which of its frames are real."""
    padded = pad_sequence(frames.split(lengths), batch_first=True)
    return padded, (torch.arange(padded.shape[1]) < torch.tensor(lengths)[:, None]).to(frames.device)


class ClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.terms = nn.EmbeddingBag(100000, 64, mode="sum")
        hidden = [layer for sizes in pairwise((104, 256, 128, 64)) for layer in (nn.Linear(*sizes), nn.ReLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(64, 1), nn.Sigmoid())

    def forward(self, terms: Tensor, counts: Tensor) -> Tensor:
        return self.layers(torch.cat([self.terms(terms), counts], 1))


class Detector(nn.Sequential):
    def __init__(self) -> None:
        super().__init__()
        for inputs, maps in pairwise((3, 16, 32, 64, 128, 256)):
            convolution = _convolution(inputs, maps, 3, bias=False)
            self.extend([convolution, nn.BatchNorm2d(maps), nn.LeakyReLU(0.1), nn.MaxPool2d(2)])
        self.append(_convolution(256, 30, 1))

    def forward(self, image: Tensor) -> Tensor:
        return super().forward(image)


class MobileNet(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(_convolution(3, 32, 3, 2), nn.ReLU())
        for (inputs, maps), stride in zip(pairwise((32, 64, 128, 128, 256, 256)), (1, 2, 1, 2, 1), strict=True):
            depthwise = _convolution(inputs, inputs, 3, stride, groups=inputs, bias=False)
            self.extend([depthwise, nn.BatchNorm2d(inputs), nn.ReLU()])
            self.extend([_convolution(inputs, maps, 1, bias=False), nn.BatchNorm2d(maps), nn.ReLU()])
        self.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 100), nn.Softmax(1)])

    def forward(self, image: Tensor) -> Tensor:
        return super().forward(image)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(_convolution(*sizes, 3) for sizes in pairwise((1, 16, 32, 64)))
        self.up = nn.ModuleList(nn.ConvTranspose2d(*sizes, 2, 2) for sizes in pairwise((64, 64, 32, 16)))
        self.merge = nn.ModuleList(_convolution(2 * maps, maps, 3) for maps in (64, 32, 16))
        self.last = _convolution(16, 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        h, skips = image, []
        for down in self.down:
            skips.append(down(h).relu())
            h = functional.max_pool2d(skips[-1], 2)
        for up, merge, skip in zip(self.up, self.merge, reversed(skips), strict=True):
            h = merge(torch.cat([up(h), skip], 1)).relu()
        return self.last(h).sigmoid()


class TextConvolution(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.last = nn.Embedding(30000, 128), nn.Linear(256, 4)
        self.windows = nn.ModuleList(nn.Conv1d(128, 128, size, padding="same") for size in (3, 5))

    def forward(self, words: Tensor, lengths: list[int]) -> Tensor:
        h, real = _padded(self.words(words[:, 0]), lengths)
        return self.last(torch.cat([(window(h.mT).relu() * real[:, None]).amax(2) for window in self.windows], 1))


class SelfAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.last = nn.Embedding(8000, 128), nn.Linear(128, 9)
        self.projections = nn.ModuleList(nn.Linear(128, 3 * 128) for _ in range(2))
        self.wide = nn.ModuleList(nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 128)) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(128) for _ in range(4))

    def forward(self, words: Tensor, lengths: list[int]) -> Tensor:
        h, real = _padded(self.words(words[:, 0]), lengths)
        for i, (project, wide) in enumerate(zip(self.projections, self.wide, strict=True)):
            h = self.norms[2 * i](h + functional.scaled_dot_product_attention(*project(h).chunk(3, 2), real[:, None]))
            h = self.norms[2 * i + 1](h + wide(h))
        return self.last(h)[real]


class KeywordGru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cells, self.last = nn.GRU(40, 128, 2), nn.Linear(128, 12)

    def forward(self, frames: Tensor, lengths: list[int]) -> Tensor:
        return self.last(self.cells(_packed(frames, lengths))[1][-1]).softmax(1)


class AcousticBilstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cells = nn.ModuleList(nn.LSTM(inputs, 192, bidirectional=True) for inputs in (80, 384, 384))
        self.norms, self.last = nn.ModuleList(nn.LayerNorm(384) for _ in range(3)), nn.Linear(384, 500)

    def forward(self, frames: Tensor, lengths: list[int]) -> Tensor:
        h = _packed(frames, lengths)
        for cell, norm in zip(self.cells, self.norms, strict=True):
            h = h._replace(data=norm(cell(h)[0].data))
        return self.last(h.data).log_softmax(1)


class SensorRnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.last = nn.RNN(6, 64), nn.Linear(64, 3)

    def forward(self, frames: Tensor, lengths: list[int]) -> Tensor:
        return self.last(pad_packed_sequence(self.cell(_packed(frames, lengths))[0])[0].sum(0))


TWINS: dict[str, type[nn.Module]] = {
    "acoustic_bilstm": AcousticBilstm,
    "click_model": ClickModel,
    "detector": Detector,
    "keyword_gru": KeywordGru,
    "mobile_net": MobileNet,
    "self_attention": SelfAttention,
    "sensor_rnn": SensorRnn,
    "text_convolution": TextConvolution,
    "u_net": UNet,
}


def call_of(
    twin: nn.Module, arrays: Mapping[str, np.ndarray], lengths: list[int] | None, device: str, training: bool
) -> Callable[[], np.ndarray]:
    """One inference or one training step, from arrays on the host to a result on the host, in eager mode."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    twin.to(device).train(training)
    optimizer = torch.optim.SGD(twin.parameters(), 1e-4, momentum=0.9)

    def forward() -> Tensor:
        inputs = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        return twin(**inputs) if lengths is None else twin(**inputs, lengths=lengths)

    @torch.inference_mode()
    def infer() -> np.ndarray:
        return forward().cpu().numpy()

    def step() -> np.ndarray:
        optimizer.zero_grad()
        loss = forward().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach().cpu().numpy()

    return step if training else infer
