"""The chunked loss, alone and inside transformers' models, against dense logits."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from references import assert_near, gradients, load
from torch.testing import assert_close

from tightfit.torch import chunked_cross_entropy, use_chunked_loss

TINY = {
    "vocab_size": 1500,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def operands(tokens, classes):
    """Makes a hidden state, a weight, a bias and labels, of which every third is the class 7."""
    torch.manual_seed(0)
    shapes = [(2, tokens, 24), (classes, 24), (classes,)]
    labels = torch.randint(classes, (2, tokens))
    labels[:, ::3] = 7
    labels[0, 1] = classes - 1
    return *(torch.randn(shape, requires_grad=True) for shape in shapes), labels


@pytest.mark.parametrize(("tokens", "classes"), [(5, 11), (800, 2049)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (30.0, None), (0.5, 3.0)])
def test_the_loss_and_its_gradients_match_dense_autograd(tokens, classes, reduction, scale, softcap):
    hidden, weight, bias, labels = operands(tokens, classes)
    options = {"ignore_index": 7, "reduction": reduction}
    ours = chunked_cross_entropy(hidden, weight, labels, bias, scale=scale, softcap=softcap, **options)
    logits = scale * F.linear(hidden.double(), weight.double(), bias.double())
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    theirs = F.cross_entropy(logits.transpose(1, 2), labels, **options).float()
    d_loss = torch.rand_like(theirs)

    def results(loss):
        return dict(enumerate([loss, *torch.autograd.grad(loss, [hidden, weight, bias], d_loss, retain_graph=True)]))

    # A retained graph must give the same gradients a second time.
    for _ in range(2):
        assert_near(results(ours), results(theirs))


def test_16_bit_operands_and_autocast_are_computed_in_float32():
    hidden, weight, _, labels = operands(5, 1100)
    hidden, weight = hidden.bfloat16(), weight.bfloat16()
    with torch.autocast("cpu"):
        ours = chunked_cross_entropy(hidden, weight, labels)
        our_gradients = torch.autograd.grad(ours, [hidden, weight])
    theirs = F.cross_entropy(F.linear(hidden.float(), weight.float()).transpose(1, 2), labels)
    assert_close(ours, theirs)
    assert_close(our_gradients, torch.autograd.grad(theirs, [hidden, weight]))


def test_a_batch_without_targets_has_gradients_of_zero_and_nan_is_not_hidden():
    hidden, weight, _, labels = operands(5, 11)
    ignored = torch.full_like(labels, -100)
    assert chunked_cross_entropy(hidden, weight, ignored, reduction="sum") == 0
    mean = chunked_cross_entropy(hidden, weight, ignored)
    assert mean.isnan()
    assert all((gradient == 0).all() for gradient in torch.autograd.grad(mean, [hidden, weight]))
    weight.data[3, 3] = torch.nan
    assert chunked_cross_entropy(hidden, weight, labels).isnan()


def test_bad_operands_are_refused_by_name():
    hidden, weight, bias, labels = operands(5, 11)
    good = {"hidden": hidden, "weight": weight, "labels": labels}
    for change, words in [
        ({"labels": labels + 1}, "a label is 11.*11 classes"),
        ({"labels": labels * 0 - 1}, "a label is -1.*ignore_index is -100"),
        ({"labels": labels.T}, r"labels.*\[5, 2\].*\[2, 5\]"),
        ({"labels": labels.float()}, "torch.int64"),
        ({"weight": weight.T}, "width"),
        ({"bias": bias[1:]}, "bias"),
        ({"hidden": hidden.to("meta")}, "CPU only"),
        ({"reduction": "avg"}, "reduction"),
        ({"softcap": 0}, "softcap"),
        ({"scale": torch.nan}, "scale"),
    ]:
        with pytest.raises(ValueError, match=words):
            chunked_cross_entropy(**(good | change))


def both_models(family="llama", **settings):
    """Makes a random model in which every weight is trained, with the chunked loss and without."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY, **settings)
    plain = transformers.AutoModelForCausalLM.from_config(config).eval()
    return use_chunked_loss(copy.deepcopy(plain)), plain


@pytest.fixture
def batch():
    ids = torch.randint(3, TINY["vocab_size"], (2, 9), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(9) < 3, -100)}


def assert_same_training(ours, plain, loss_of):
    losses = [loss_of(model) for model in (ours, plain)]
    assert_close(*losses)
    torch.autograd.backward(losses)
    # All at once, since a few, such as that of the keys' bias, are zero apart from rounding.
    flat = [{"all": torch.cat([each.flatten() for each in gradients(model).values()])} for model in (ours, plain)]
    assert_near(*flat, share=1e-5)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {}),
        ("phi", {}),
        ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 16}),
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {"logit_scale": 0.3}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    ],
)
def test_each_family_keeps_its_loss_and_gradients_without_computing_logits(batch, family, settings):
    ours, plain = both_models(family, **settings)
    assert_same_training(ours, plain, lambda model: model(**batch).loss)
    logits = ours(**batch).logits
    assert logits.recipe.values is None
    assert_close(logits.detach(), plain(**batch).logits)


def test_the_keywords_of_transformers_loss_are_honoured(batch):
    ids = batch["input_ids"]
    for keywords in [
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(7)},
        {"labels": ids, "ignore_index": int(ids[0, 4])},
        {"shift_labels": ids.flip(1)},
        {"labels": ids[:, -4:], "logits_to_keep": 4},
    ]:
        assert_same_training(*both_models(), lambda model, keywords=keywords: model(**(batch | keywords)).loss)


def masked_in_place(logits):
    logits[..., :700] = -5.0
    logits /= 3
    return logits.logsumexp(-1).mean()


class Square(torch.autograd.Function):
    """A function from outside PyTorch, as a fused kernel would be."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: logits[:, :-1].contiguous().log_softmax(-1)[..., 5].mean(),
        lambda logits: (logits.tanh() * 2).tanh().square().mean(),
        lambda logits: Square.apply(logits).mean(),
        masked_in_place,
    ],
)
@pytest.mark.parametrize(("family", "settings"), [("phi", {}), ("gemma2", {"final_logit_softcapping": 2.0})])
def test_a_loss_on_the_logits_gets_their_values_and_gradients(batch, read, family, settings):
    def loss_of(model):
        output = model(**batch)
        return output.loss + read(output.logits)

    assert_same_training(*both_models(family, **settings), loss_of)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_logits_leave_pytorch_as_ordinary_values(batch, mode):
    ours, plain = both_models()
    with mode():
        expected = plain(**batch).logits
        for convert in [
            lambda logits: torch.from_numpy(logits.numpy()),
            lambda logits: torch.tensor(logits.tolist()),
            lambda logits: pickle.loads(pickle.dumps(logits)),
            lambda logits: logits.clone(),
            lambda logits: logits.mul_(2) / 2,
            copy.deepcopy,
        ]:
            assert_close(convert(ours(**batch).logits), expected)
        assert repr(ours(**batch).logits) == repr(expected)
        assert type(ours(batch["input_ids"]).logits) is torch.Tensor


def test_logits_are_not_computed_from_a_head_that_has_been_updated(batch):
    ours, _ = both_models()
    output = ours(**batch)
    output.loss.backward()
    torch.optim.SGD(ours.parameters(), lr=0.1).step()
    with pytest.raises(RuntimeError, match="head has changed"):
        output.logits.argmax(-1)


def test_the_loss_survives_resizing_copying_and_a_failed_call(batch):
    ours, _ = both_models()
    ours.resize_token_embeddings(1600, mean_resizing=False)
    ours = copy.deepcopy(use_chunked_loss(ours))
    with pytest.raises(ValueError, match="1600 classes"):
        ours(batch["input_ids"], labels=batch["input_ids"] + 1600)
    assert type(ours(batch["input_ids"]).logits) is torch.Tensor
    assert ours(**batch).logits.recipe.values is None


def test_a_model_with_another_loss_is_refused_by_name(fixtures):
    custom = load(fixtures / "llama")
    custom.loss_function = F.mse_loss
    for model, words in [
        (custom, "its loss is mse_loss"),
        (custom.model, "LlamaModel.*no language head"),
        (torch.nn.Linear(2, 2), "not a model of transformers"),
    ]:
        with pytest.raises(ValueError, match=words):
            use_chunked_loss(model)


def test_reshaping_lazy_logits_in_place_is_refused(fixtures):
    model = load(fixtures / "llama")
    use_chunked_loss(model)
    ids = torch.arange(9)[None]
    with torch.no_grad(), pytest.raises(RuntimeError, match="in place"):
        model(ids, labels=ids).logits.transpose_(0, 1)
