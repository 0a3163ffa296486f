"""The pretrained BLIP, on scikit-learn's two photographs."""

import pytest
import torch
import transformers as hf
from sklearn.datasets import load_sample_images

import pyfact
from tests import zoo
from tests.oracle import TOLERANCE, assert_near

pytestmark = pytest.mark.pretrained

NAME = "Salesforce/blip-vqa-base"


def test_blip_starts_as_the_original_and_trains_on_cpp_as_the_reference_does():
    model, processor = hf.BlipForQuestionAnswering.from_pretrained(NAME), hf.BlipProcessor.from_pretrained(NAME)
    questions = ["what is in the picture?", "what color is the flower in this one?"]
    given = processor(load_sample_images().images, questions, padding=True, return_tensors="pt")
    given["pixel_values"] = torch.nn.functional.interpolate(given["pixel_values"], 160, mode="area")
    labels = processor.tokenizer(["pagoda", "dahlia"], padding=True, return_tensors="pt").input_ids

    @torch.no_grad()
    def behaviour():
        answers = model.generate(**given, max_new_tokens=5, interpolate_pos_encoding=True)
        return answers, model(**given, labels=labels, interpolate_pos_encoding=True).loss

    answers, loss = behaviour()
    assert processor.decode(answers[1], skip_special_tokens=True) == "orange"
    pyfact.apply(model, pyfact.UniAdapterConfig())
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == 18_874_368
    after = behaviour()
    assert torch.equal(after[0], answers)
    assert_near(after[1], loss, TOLERANCE[torch.float32])  # the kernels sum in another order than torch
    with zoo.unfused():
        assert torch.equal(behaviour()[1], loss)

    video, curves = pyfact.VideoBlip(model), {}
    start = {name: tensor.clone() for name, tensor in model.pyfact.state_dict().items()}
    for backend in ("cpp", "reference"):
        model.pyfact.load_state_dict(start)
        optimizer, curves[backend] = torch.optim.AdamW(model.pyfact.parameters(), lr=5e-5), []
        for _ in range(4):
            with pyfact.use_backend(backend):
                loss = video(**given, labels=labels).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            curves[backend].append(loss.item())
    print(curves)
    assert all(later < earlier for earlier, later in zip(curves["cpp"], curves["cpp"][1:], strict=False))
    assert_near(torch.tensor(curves["cpp"]), torch.tensor(curves["reference"]), 1e-4)

    adapters = list(model.pyfact.shared.children())
    downs = [adapter.down.weight for adapter in adapters]
    for modality in ("visual", "text", "cross"):
        branches = []

        def note(_, args, output, modality=modality, branches=branches):
            """Holds the other modalities' branches constant, so that only this one reaches the down-projection."""
            if args[1] == modality:
                branches.append(output)
                return output
            return args[2] + (output - args[2]).detach()

        hooks = [adapter.register_forward_hook(note) for adapter in adapters]
        grads = torch.autograd.grad(video(**given, labels=labels).loss, downs)
        assert branches and all(grad.any() for grad in grads), modality
        for hook in hooks:
            hook.remove()
