"""PyTorch models of the same architectures and sizes, assembled from transformers.

Each has a frozen `encoder` and a `decoder`, and returns mask logits and class probabilities. Where
transformers lacks a part, it is omitted or simplified, which favors the baseline.
"""

from functools import partial

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.clip.modeling_clip import CLIPEncoderLayer
from transformers.models.mask2former import modeling_mask2former as mask2former
from transformers.models.maskformer.modeling_maskformer import MaskFormerPixelDecoder

STAGES = ["stage1", "stage2", "stage3", "stage4"]
DINO = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)


def build_mlp(*widths: int) -> nn.Sequential:
    pairs = zip(widths, widths[1:], strict=False)  # noqa: RUF007
    return nn.Sequential(*[x for pair in pairs for x in (nn.Linear(*pair), nn.ReLU())][:-1])


def compute_logits(embeddings: Tensor, text: Tensor) -> Tensor:
    """The last row of `text` is the void class."""
    return 50 * (F.normalize(embeddings, dim=-1) @ text.T).float()


def pool_by_mask(masks: Tensor, x: Tensor) -> Tensor:
    inside = (F.interpolate(masks, x.shape[2:], mode="bilinear") > 0).flatten(2).to(x.dtype)
    return inside @ x.flatten(2).mT / (inside.sum(-1, keepdim=True) + 1e-8)


class FcClip(nn.Module):
    """Classifies the masks of the last layer only; the official code does so for all ten."""

    dim, kernel = 768, "bilinear"

    def __init__(self) -> None:
        super().__init__()
        widths = [192, 384, 768, 1536]
        encoder_config = transformers.ConvNextConfig(
            hidden_sizes=widths, depths=[3, 3, 27, 3], out_features=STAGES
        )
        self.config = transformers.Mask2FormerConfig(
            backbone_config=encoder_config, num_queries=250, num_labels=150
        )
        self.encoder = transformers.ConvNextBackbone(encoder_config)
        self.clip = build_mlp(1536, 1536, 768)
        self.decoder = nn.ModuleList(
            [
                mask2former.Mask2FormerPixelDecoder(self.config, widths),
                mask2former.Mask2FormerTransformerModule(256, self.config),
                build_mlp(256, 256, 256, 768),
            ]
        )

    def decode_layers(self, maps: list[Tensor]) -> tuple[object, Tensor]:
        pixels = self.decoder[0](maps)
        outputs = self.decoder[1](list(pixels.multi_scale_features), pixels.mask_features)
        return outputs, pixels.mask_features

    def forward(self, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.encoder(image).feature_maps
        outputs, pixels = self.decode_layers(maps)
        masks, states = outputs.masks_queries_logits[-1], outputs.intermediate_hidden_states[-1]
        embeddings = self.decoder[2](states.transpose(0, 1) + pool_by_mask(masks, pixels))
        logits = compute_logits(embeddings, text)
        clip = compute_logits(self.clip(pool_by_mask(masks, maps[-1])), text[:-1])
        mixed = (0.4 * logits[..., :-1].log_softmax(-1) + 0.6 * clip.log_softmax(-1)).softmax(-1)
        void = logits.softmax(-1)[..., -1:]
        return masks, torch.cat([mixed * (1 - void), void], -1)

    def compute_loss(self, image: Tensor, text: Tensor, masks: list, labels: list) -> Tensor:
        """Returns Mask2Former's loss, summed over all decoder layers."""
        with torch.no_grad():
            maps = self.encoder(image).feature_maps
        outputs, pixels = self.decode_layers(maps)
        layers = zip(outputs.masks_queries_logits, outputs.intermediate_hidden_states, strict=True)
        *auxiliary, last = (
            {
                "masks_queries_logits": x.float(),
                "class_queries_logits": compute_logits(
                    self.decoder[2](states.transpose(0, 1) + pool_by_mask(x, pixels)), text
                ),
            }
            for x, states in layers
        )
        criterion = mask2former.Mask2FormerLoss(self.config, {}).to(image.device)
        terms = criterion(
            **last, mask_labels=masks, class_labels=labels, auxiliary_predictions=auxiliary
        )
        return sum(terms.values())


class XDecoder(nn.Module):
    """The tiny variant's FocalNet lacks the two 3x3 depthwise convolutions of each block."""

    dim, kernel = 512, "bicubic"

    def __init__(
        self, width: int = 96, depth: int = 6, levels: int = 3, query_count: int = 101
    ) -> None:
        super().__init__()
        encoder_config = transformers.FocalNetConfig(
            embed_dim=width,
            depths=[2, 2, depth, 2],
            focal_levels=[levels] * 4,
            use_conv_embed=True,
            use_post_layernorm=True,
            out_features=STAGES,
        )
        self.encoder = transformers.FocalNetModel(encoder_config, add_pooling_layer=False)
        queries = transformers.Mask2FormerConfig(
            hidden_dim=512, feature_size=512, mask_feature_size=512, num_queries=query_count
        )
        layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
        self.decoder = nn.ModuleList(
            [
                nn.Conv2d(8 * width, 512, 1),
                nn.TransformerEncoder(layer, 6),
                MaskFormerPixelDecoder(
                    in_features=512,
                    lateral_widths=[width, 2 * width, 4 * width],
                    feature_size=512,
                    mask_feature_size=512,
                ),
                mask2former.Mask2FormerTransformerModule(512, queries),
                nn.Linear(512, 512),
            ]
        )

    def forward(self, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        project, encoder, pyramid, queries, embed = self.decoder
        x, grid = self.encoder.embeddings(image)
        maps = []
        for stage in self.encoder.encoder.stages:
            x, tokens, sizes = stage(x, grid)
            maps.append(tokens.mT.unflatten(2, grid))
            grid = sizes[-2:]
        top = project(maps[-1])
        top = encoder(top.flatten(2).mT).mT.reshape(top.shape)
        pixels = pyramid([*maps[:-1], top], output_hidden_states=True)
        outputs = queries([top, *pixels.hidden_states[:2]], pixels.last_hidden_state)
        states = outputs.intermediate_hidden_states[-1].transpose(0, 1)
        return outputs.masks_queries_logits[-1], compute_logits(embed(states), text).softmax(-1)


class San(nn.Module):
    kernel = "bilinear"

    def __init__(self, large: bool = False) -> None:
        super().__init__()
        width, depth, self.patch, self.factor = (1024, 24, 14, 0.7) if large else (768, 12, 16, 0.5)
        self.dim, self.heads, self.step = 768 if large else 512, width // 64, depth // 4
        encoder_config = transformers.CLIPVisionConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=depth,
            num_attention_heads=self.heads,
            patch_size=self.patch,
        )
        self.encoder = transformers.CLIPVisionModel(encoder_config)
        side = transformers.CLIPVisionConfig(
            hidden_size=240, intermediate_size=960, num_attention_heads=6, hidden_act="gelu"
        )
        side._attn_implementation = "sdpa"
        self.project = nn.Linear(width, self.dim)
        self.decoder = nn.ModuleDict(
            {
                "patches": nn.Conv2d(3, 240, 16, 16),
                "queries": nn.Embedding(100, 240),
                "blocks": nn.ModuleList(CLIPEncoderLayer(side) for _ in range(8)),
                "fuse": nn.ModuleList(
                    nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 240)) for _ in range(4)
                ),
                "kernels": build_mlp(240, 256, 256, 256),
                "pixels": build_mlp(240, 256, 256, 256),
                "biases": build_mlp(240, 256, 256, self.heads * 256),
            }
        )

    def forward(self, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        clip, side = getattr(self.encoder, "vision_model", self.encoder), self.decoder
        downscaled = F.interpolate(image, scale_factor=self.factor, mode="bilinear")
        tokens = [clip.pre_layrnorm(clip.embeddings(downscaled, interpolate_pos_encoding=True))]
        for block in clip.encoder.layers[:-1]:
            tokens.append(block(tokens[-1], None))

        x = side["patches"](image)
        grid, coarse = x.shape[2:], [n // self.patch for n in downscaled.shape[2:]]
        x = torch.cat([side["queries"].weight.expand(len(x), -1, -1), x.flatten(2).mT], 1)
        for i, block in enumerate(side["blocks"]):
            if i < 4:
                fused = side["fuse"][i](tokens[self.step * i][:, 1:]).mT.unflatten(2, coarse)
                x = x + F.pad(
                    F.interpolate(fused, grid, mode="bilinear").flatten(2).mT, (0, 0, 100, 0)
                )
            x = block(x, None)
        kernels = side["kernels"](x[:, :100])
        masks = (kernels @ side["pixels"](x[:, 100:]).mT).unflatten(2, grid)
        keys = side["biases"](x[:, 100:]).unflatten(2, (self.heads, 256))
        bias = torch.einsum("bqc,bphc->bhqp", kernels, keys).flatten(1, 2).unflatten(2, grid)
        bias = F.adaptive_max_pool2d(bias, coarse).flatten(2).unflatten(1, (self.heads, 100))

        first_block = 3 * self.step
        x = tokens[first_block][:, :1].expand(-1, 100, -1)
        for block, context in zip(
            clip.encoder.layers[first_block:], tokens[first_block:], strict=True
        ):
            attention, patches = block.self_attn, block.layer_norm1(context[:, 1:])
            queries = attention.q_proj(block.layer_norm1(x))
            parts = queries, attention.k_proj(patches), attention.v_proj(patches)
            heads = (y.unflatten(2, (self.heads, 64)).transpose(1, 2) for y in parts)
            x = x + attention.out_proj(
                F.scaled_dot_product_attention(*heads, bias).transpose(1, 2).flatten(2)
            )
            x = x + block.mlp(block.layer_norm2(x))
        return masks, compute_logits(self.project(clip.post_layernorm(x)), text).softmax(-1)


class Siglip(nn.Module):
    """The two encoders and the pooling head. One linear layer replaces our whole decoder."""

    dim, kernel = 768, "bilinear"

    def __init__(self) -> None:
        super().__init__()
        self.encoder = transformers.SiglipVisionModel(transformers.SiglipVisionConfig())
        self.dino = transformers.Dinov2Model(DINO)
        self.decoder = nn.Linear(384, 96)

    def forward(self, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        rows, cols = (side // 16 for side in image.shape[2:])
        downscaled = F.interpolate(image, (rows * 12, cols * 12), mode="bicubic")
        tokens = self.encoder(downscaled, interpolate_pos_encoding=True).last_hidden_state
        pooling = getattr(self.encoder, "vision_model", self.encoder).head
        patches = tokens + pooling.mlp(pooling.layernorm(tokens))
        cells = self.dino(F.interpolate(image, (rows * 14, cols * 14), mode="bicubic"))
        masks = self.decoder(cells.last_hidden_state[:, 1:]).mT.unflatten(2, (rows, cols))
        embeddings = pool_by_mask(masks, patches.mT.unflatten(2, (rows * 3 // 4, cols * 3 // 4)))
        return masks, compute_logits(embeddings, text).softmax(-1)


MODELS = {"fcclip_l": FcClip, "xdecoder_t": XDecoder, "san_b16": San, "siglip": Siglip}
MODELS |= {"xdecoder_l": partial(XDecoder, 192, 18, 4, 201), "san_l14": partial(San, large=True)}


def compute_semantic_labels(
    masks: Tensor, probabilities: Tensor, size: tuple[int, int], kernel: str
) -> Tensor:
    """Mask2Former's semantic result of a batch, in the masks' dtype."""
    if kernel == "bicubic":  # The antialiased kernel has no bfloat16 form on a CPU.
        masks = F.interpolate(masks.float(), size, mode=kernel, antialias=True).to(masks.dtype)
    else:
        masks = F.interpolate(masks, size, mode=kernel)
    scores = probabilities[..., :-1].to(masks.dtype).mT @ masks.sigmoid().flatten(2)
    return scores.argmax(1).to(torch.uint8).unflatten(1, size)


def results(
    masks: Tensor, probabilities: Tensor, size: tuple[int, int], tasks: list[str], kernel: str
) -> dict[str, object]:
    """Mask2Former's post-processing of one image. The first half of the classes are things."""
    class_count, outputs = probabilities.shape[1] - 1, {}
    if "semantic" in tasks:
        outputs["semantic"] = compute_semantic_labels(
            masks[None], probabilities[None], size, kernel
        )[0]
    masks = masks.float() if kernel == "bicubic" else masks
    masks = F.interpolate(masks[None], size, mode=kernel, antialias=kernel == "bicubic")[0]
    if "panoptic" in tasks:
        scores, labels = probabilities.max(-1)
        is_kept = labels < class_count
        soft_masks = masks.sigmoid()[is_kept]
        ids = torch.zeros(size, dtype=torch.int32, device=masks.device)
        best = (scores[is_kept, None, None] * soft_masks).argmax(0) if is_kept.any() else None
        stuff: dict[int, int] = {}
        for i, label in enumerate(labels[is_kept].tolist()):
            assigned, inside = best == i, soft_masks[i] >= 0.5
            segment = assigned & inside
            if segment.any() and assigned.sum().item() >= 0.8 * inside.sum().item():
                ids[segment] = i + 1 if label < class_count // 2 else stuff.setdefault(label, i + 1)
        outputs["panoptic"] = ids.cpu()
    if "instance" in tasks:
        scores, pairs = probabilities[:, :-1].flatten().topk(100)
        things = pairs % class_count < class_count // 2
        selected = masks[pairs[things] // class_count]
        inside = (selected > 0).float()
        mask_scores = (selected.sigmoid() * inside).sum((1, 2)) / (inside.sum((1, 2)) + 1e-6)
        outputs["instance"] = inside.bool().cpu(), (scores[things] * mask_scores).cpu()
    return outputs
