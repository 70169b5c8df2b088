"""DINOv2 and a projector in front of DistilGPT2, with their published weights."""

import pytest
import torch
import transformers
from torch import nn

import ranks
from training import Case, train_plainly, train_sharded

COLOURS = ("red", "green", "blue")
SENTENCES = ("The train left before dawn.", "Bread rises in a warm room.", "She paid for both of the tickets.")


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        # Both load in evaluation mode, so there is no dropout to differ.
        self.vision = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
        self.language = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        self.projector = nn.Linear(self.vision.config.hidden_size, self.language.config.hidden_size)

    def forward(self, text, picture=None):
        labels = self.tokenizer(text, return_tensors="pt").input_ids
        embeddings = self.language.get_input_embeddings()(labels)
        if picture is not None:
            prefix = self.projector(self.vision(picture).last_hidden_state)
            embeddings = torch.cat([prefix, embeddings], dim=1)
            labels = nn.functional.pad(labels, (prefix.shape[1], 0), value=-100)
        return self.language(inputs_embeds=embeddings, labels=labels).loss


def loss(forward, model, key):
    if key % 2:
        return forward(SENTENCES[key % 3])
    picture = torch.randn(1, 3, 56, 56, generator=torch.Generator().manual_seed(key)) / 4
    picture[:, key % 3] += 2
    return forward(f"A picture that is mostly {COLOURS[key % 3]}.", picture)


def adamw(params):
    return torch.optim.AdamW(params, lr=2e-5, eps=1e-6)


ZERO = {"stage3_max_live_parameters": 2e7, "stage3_param_persistence_threshold": 1e4, "reduce_bucket_size": 1e6}
CASE = Case(Captioner, loss, {"gradient_clipping": 1.0}, ZERO, steps=12, optimizer=adamw)


def _losses(stage):
    return train_sharded(CASE, stage)[1]


@pytest.fixture(scope="module")
def expected():
    return train_plainly(CASE, 2)[2]


@pytest.mark.pretrained
@pytest.mark.parametrize("stage", [2, 3])
def test_the_loss_curve_is_that_of_one_plain_process(stage, expected):
    first, second = ranks.run(2, _losses, stage)
    actual = first | second
    curve = [sum(actual[key] for rank in (0, 1) for key in CASE.keys(step, rank)) / 4 for step in range(CASE.steps)]
    worst = max(abs(actual[key] / expected[key] - 1) for key in expected)
    print(f"ZeRO-{stage}: loss {curve[0]:.3f} to {curve[-1]:.3f}, at worst {worst:.1e} from the plain process")
    assert worst < 1e-3
    assert curve[-1] < curve[0] / 2
