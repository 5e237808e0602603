"""Adapted models of speech and vision."""

import copy

import pytest
import torch
import transformers
from language_models import assert_close, watch

import torch_jagged
from torch_jagged import FallbackWarning
from torch_jagged.huggingface import adapt

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")

BY_FRAME = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}


def wav2vec2(**options):
    config = transformers.Wav2Vec2Config(
        vocab_size=20,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        conv_dim=(8, 8),
        conv_stride=(4, 2),
        conv_kernel=(8, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        mask_time_length=2,
        layerdrop=0.0,
        **options,
    )
    plain = transformers.Wav2Vec2ForCTC(config).eval()
    return adapt(copy.deepcopy(plain)), plain


def clips():
    return [torch.randn(n) for n in (300, 800, 500)]


@pytest.mark.parametrize("options", [{}, BY_FRAME])
def test_jagged_clips_equal_the_loop(options):
    model, plain = wav2vec2(**options)
    sounds, texts = clips(), [torch.tensor(text) for text in ([5, 6], [7, 8, 9], [4])]
    got = model(torch_jagged.collate(sounds), labels=torch_jagged.collate(texts))
    alone = [plain(x[None], labels=text[None]) for x, text in zip(sounds, texts, strict=True)]
    assert_close(list(got.logits), [output.logits[0] for output in alone])
    assert_close(got.loss, sum(output.loss for output in alone))


def test_spec_augment_masks_frames_of_each_jagged_clip():
    model, _ = wav2vec2(feat_proj_dropout=0.0)
    seen = watch(model.wav2vec2.encoder)
    labels = torch_jagged.collate([[5, 6], [7, 8, 9], [4]])
    model.train()(torch_jagged.collate(clips()), labels=labels).loss.backward()
    mark = model.wav2vec2.masked_spec_embed
    for frames in seen[-1].unbind():
        assert 2 <= (frames == mark).all(1).sum() < len(frames) / 2
    assert mark.grad.abs().max() > 0


def test_padded_clips_skip_the_padding():
    model, plain = wav2vec2(**BY_FRAME)
    sounds, mask = torch_jagged.to_padded(torch_jagged.collate(clips()))
    labels, seen = torch.tensor([[5, 6, -100], [7, 8, 9], [4, -100, -100]]), watch(model.lm_head)
    got, want = (each(sounds, mask.long(), labels=labels) for each in (model, plain))
    assert seen[-1].is_nested
    real = plain._get_feature_vector_attention_mask(want.logits.size(1), mask.long())
    assert_close((got.loss, got.logits[real]), (want.loss, want.logits[real]))
    assert (got.logits[~real].argmax(1) == plain.config.pad_token_id).all()


def test_group_norm_keeps_the_padding_and_warns_once():
    model, plain = wav2vec2()
    sounds, mask = torch_jagged.to_padded(torch_jagged.collate(clips()))
    with pytest.warns(FallbackWarning, match="depends on the padding") as caught:
        outputs = [model(sounds, mask.long()).logits for _ in range(2)]
    assert len(caught) == 1
    assert_close(outputs[1], plain(sounds, mask.long()).logits)


def test_whisper_says_that_it_needs_one_length():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.WhisperConfig(d_model=12, num_mel_bins=4, max_source_positions=8, **sizes)
    model = adapt(transformers.WhisperForConditionalGeneration(config).eval())
    features = torch_jagged.collate([torch.randn(4, n) for n in (6, 16)])
    with pytest.raises(ValueError, match="one fixed length"):
        model.generate(features)
    with pytest.raises(ValueError, match="of length 16"):
        model(features, decoder_input_ids=torch.ones(2, 1).long())


def detr():
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"]
    )
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("ffn_dim", 16), ("attention_heads", 2))
    }
    config = transformers.DetrConfig(backbone_config=backbone, d_model=16, num_queries=5, **sizes)
    plain = transformers.DetrForObjectDetection(config).eval()
    return adapt(copy.deepcopy(plain)), plain


def images():
    return [torch.randn(3, *size) for size in ((64, 96), (128, 80), (96, 96))]


@pytest.mark.parametrize("counts", [(1, 3, 2), (3, 3, 3), (0, 5, 1)])
def test_detr_trains_with_any_number_of_boxes(counts):
    model, plain = detr()
    pictures = images()
    labels = [
        {"class_labels": torch.ones(n).long(), "boxes": torch.rand(n, 4) * 0.3 + 0.2}
        for n in counts
    ]
    got = model(torch_jagged.collate(pictures), labels=labels)
    alone = [plain(picture[None]) for picture in pictures]
    logits, boxes = (torch.cat([x[name] for x in alone]) for name in ("logits", "pred_boxes"))
    assert_close((got.logits, got.pred_boxes), (logits, boxes))
    want = plain.loss_function(logits, labels, "cpu", boxes, plain.config, None, None)[0]
    assert_close(got.loss, want)
    tables = (each.model.query_position_embeddings.weight for each in (model, plain))
    assert_close(*map(torch.autograd.grad, (got.loss, want), tables))


def test_a_padded_canvas_that_changes_the_result_warns_once():
    model, plain = detr()
    canvas, mask = torch.zeros(3, 3, 128, 96), torch.zeros(3, 128, 96).long()
    for i, picture in enumerate(images()):
        _, height, width = picture.shape
        canvas[i, :, :height, :width], mask[i, :height, :width] = picture, 1
    with pytest.warns(FallbackWarning, match="padding") as caught:
        outputs = [model(canvas, mask).logits for _ in range(2)]
    assert len(caught) == 1
    assert_close(outputs[1], plain(canvas, mask).logits)
