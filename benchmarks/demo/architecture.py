"""The untrained demo pipeline: AnimateDiff's block types and noise schedule, at a miniature size."""

from diffusers import AnimateDiffPipeline, AutoencoderKL, DDIMScheduler, UNetMotionModel
from transformers import CLIPTextConfig, CLIPTextModel

from benchmarks.demo.captions import MAX_TOKENS, build_tokenizer
from benchmarks.demo.clips import CELL, SIZE

TEXT_WIDTH = 32


def build_pipeline() -> AnimateDiffPipeline:
    tokenizer = build_tokenizer()
    text_encoder = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=len(tokenizer),
            hidden_size=TEXT_WIDTH,
            intermediate_size=4 * TEXT_WIDTH,
            projection_dim=TEXT_WIDTH,
            num_hidden_layers=2,
            num_attention_heads=4,
            max_position_embeddings=MAX_TOKENS,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )
    )
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 16, 32, 64),
        layers_per_block=1,
        norm_num_groups=8,
        sample_size=SIZE,
        scaling_factor=4.8,  # gives the latents about unit variance
        force_upcast=False,
    )
    unet = UNetMotionModel(
        sample_size=SIZE // CELL,
        down_block_types=("CrossAttnDownBlockMotion", "DownBlockMotion"),
        up_block_types=("UpBlockMotion", "CrossAttnUpBlockMotion"),
        block_out_channels=(48, 64),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=TEXT_WIDTH,
        num_attention_heads=2,
        motion_num_attention_heads=2,
    )
    scheduler = DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="linear",
        clip_sample=False,
        steps_offset=1,
        timestep_spacing="leading",
        # A clip is decided in the first steps, where an error in ε is 20 times as large in the clip.
        prediction_type="v_prediction",
    )
    return AnimateDiffPipeline(vae, text_encoder, tokenizer, unet, None, scheduler)
