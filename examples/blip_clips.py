"""Teach BLIP, which was trained on still pictures, to answer a question about clips, with UniAdapter.

python examples/blip_clips.py [MODEL]

Each clip is constructed: a traffic light flashes in one of its three frames. BLIP learns what the colour means.
"""

import argparse

import torch
from torch import Tensor
from transformers import AutoTokenizer, BlipForQuestionAnswering

import pyfact

FOLDER = "runs/examples/lights"
QUESTION = "what should the driver do?"
LIGHTS = {"stop": (1.0, 0.0, 0.0), "wait": (1.0, 1.0, 0.0), "go": (0.0, 1.0, 0.0)}  # red, yellow and green
FRAMES = 3
SIZE = 32  # BLIP was trained at 384 pixels. Other sizes work, and small ones are quick.


def draw_clips(answers: list[str]) -> Tensor:
    """[clips, frames, 3, height, width]. Real frames go through BLIP's image processor, and are stacked like these."""
    clips = 0.2 * torch.rand(len(answers), FRAMES, 3, SIZE, SIZE)
    for clip, answer in zip(clips, answers, strict=True):
        frame = torch.randint(FRAMES, ())
        clip[frame, :, 4:-4, 4:-4] = torch.tensor(LIGHTS[answer])[:, None, None]
    return (clips - 0.45) / 0.27  # about the mean and spread that the processor takes out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="Salesforce/blip-vqa-base")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = BlipForQuestionAnswering.from_pretrained(options.model)
    # `apply` freezes BLIP, and adds one adapter that its image, text and cross-modal layers share.
    # The default scale, 0.1, is for long runs.
    pyfact.apply(model, pyfact.UniAdapterConfig(bottleneck=32, scale=1.0))
    # `VideoBlip` runs that same model on clips, and weights each frame by how well it suits the question.
    video = pyfact.VideoBlip(model)

    def question_for(clips: Tensor) -> tuple[Tensor, Tensor]:
        text = tokenizer([QUESTION] * len(clips), padding=True, return_tensors="pt")
        return text.input_ids, text.attention_mask

    right_answers = 2 * list(LIGHTS)
    test_clips = draw_clips(right_answers)

    def answers() -> str:
        tokens = video.eval().generate(test_clips, *question_for(test_clips), max_new_tokens=4)
        return ", ".join(tokenizer.batch_decode(tokens[:, 1:], skip_special_tokens=True))

    print(f"right answers: {', '.join(right_answers)}")
    print(f"before training: {answers()}")

    labels = tokenizer(list(LIGHTS), padding=True, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)
    video.train()
    for step in range(1, options.steps + 1):
        clips = draw_clips(list(LIGHTS))  # a new clip of each colour
        loss = video(clips, *question_for(clips), labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"loss at step {step}: {loss.item():.3f}")
    print(f"after training: {answers()}")

    # UniAdapter cannot be merged into the weights. To use it later, call `load_adapter` on a fresh BLIP.
    pyfact.save_adapter(model, FOLDER)


if __name__ == "__main__":
    main()
