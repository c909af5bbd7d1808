"""Diffusion pipelines, on tiny real models."""

import copy
import pickle

import pytest
import torch
from diffusers import AutoencoderKL, DiffusionPipeline
from diffusers.modular_pipelines import ComponentSpec, InputParam, ModularPipelineBlocks, OutputParam

from otel_gpu.testing import capture
from tests.integrations import models
from tests.support.captured import tree

CALL = "pipeline StableDiffusionPipeline"


def draw(pipeline, **options):
    options = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt"} | options
    return pipeline("a secret cat", generator=torch.Generator().manual_seed(0), **options).images


def stages(call, *names):
    return [(call, None), *((name, call) for name in names)]


def test_an_image_is_one_trace_with_a_span_for_each_models_call(instrument):
    pipeline = models.diffusion()
    untraced = draw(pipeline, guidance_scale=7)
    handle = instrument(pipeline)
    with capture() as spans:
        assert torch.equal(draw(pipeline, guidance_scale=7), untraced)
        draw(models.diffusion())
        handle.remove()
        draw(pipeline)
    assert tree(spans) == stages(CALL, "text_encoder", "text_encoder", "unet", "unet", "vae.decode")
    assert spans[0].attributes["inference.inputs"] == 1
    assert spans[3].attributes["torch.module.class"] == "UNet2DConditionModel"
    assert spans[3].attributes["torch.inputs"].startswith("float32[2, 4, 8, 8]")
    assert "secret" not in "".join(span.to_json() for span in spans)
    assert "__call__" not in vars(type(pipeline.unet))


def test_with_no_code_change_the_vaes_encode_shows_too(no_code_change):
    pipeline = models.diffusion("StableDiffusionImg2ImgPipeline")
    with capture() as spans:
        draw(pipeline, image=torch.rand(1, 3, 8, 8), strength=1)
    assert tree(spans) == stages(
        "pipeline StableDiffusionImg2ImgPipeline", "text_encoder", "vae.encode", "unet", "unet", "vae.decode"
    )


def test_a_name_tells_pipelines_apart_and_an_override_adds_no_span(instrument):
    pipeline = models.diffusion()
    instrument(pipeline, name="base")

    class Own(type(pipeline)):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs)

    pipeline.__class__ = Own
    with capture() as spans:
        draw(pipeline, num_inference_steps=1)
    assert tree(spans) == stages("pipeline base", "base.text_encoder", "base.unet", "base.vae.decode")


def test_copies_and_files_hold_nothing_of_ours(instrument, tmp_path):
    instrument(pipeline := models.diffusion())
    with capture():
        draw(pipeline)
    pipeline.save_pretrained(tmp_path)
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not [data for data in (pickle.dumps(pipeline), *files) if b"otel_gpu" in data]
    with capture() as spans:
        draw(copy.deepcopy(pipeline))
    assert spans == []


class Coder(torch.nn.Linear):
    def decode(self, latents):
        return self(latents).relu()


def test_models_that_are_compiled_later_keep_their_spans_and_their_graphs(instrument):
    class Small(DiffusionPipeline):
        def __init__(self, unet, vae, movq):
            self.register_modules(unet=unet, vae=vae, movq=movq)

        def __call__(self):
            return self.movq.decode(self.vae.decode(self.unet(self.unet(torch.ones(2)))))

    graphs = []
    compiled = torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    instrument(pipeline := Small(Coder(2, 2), Coder(2, 2), Coder(2, 2)))
    with capture(), torch.no_grad():
        untraced = pipeline()
        pipeline.unet, pipeline.movq = compiled(pipeline.unet), compiled(pipeline.movq)
        pipeline.vae.decode = decode = compiled(pipeline.vae.decode)
        pipeline()
    with capture() as spans, torch.no_grad():
        assert torch.equal(pipeline(), untraced)
    assert len(graphs) == 2 and pipeline.vae.decode is decode
    assert tree(spans) == stages("pipeline Small", "unet", "unet", "vae.decode", "movq.decode")


def test_an_error_is_on_its_stage(instrument):
    def fail(*_):
        raise ValueError("no room")

    instrument(pipeline := models.diffusion())
    pipeline.vae.decoder.register_forward_pre_hook(fail)
    with capture() as spans, pytest.raises(ValueError, match="no room"):
        draw(pipeline)
    assert [span.name for span in spans if "error.type" in span.attributes] == [CALL, "vae.decode"]


def test_a_modular_pipeline_is_traced_as_the_others_are(instrument):
    class Decode(ModularPipelineBlocks):
        expected_components = property(lambda _: [ComponentSpec("vae", AutoencoderKL)])
        inputs = property(lambda _: [InputParam("latents")])
        intermediate_outputs = property(lambda _: [OutputParam("images")])

        def __call__(self, components, state):
            state.set("images", components.vae.decode(state.get("latents")).sample)
            return components, state

    pipeline, latents = Decode().init_pipeline(), torch.ones(1, 4, 4, 4)
    pipeline.update_components(vae=models.diffusion().vae)
    untraced = pipeline(latents=latents, output="images")
    instrument(pipeline)
    with capture() as spans:
        assert torch.equal(pipeline(latents=latents, output="images"), untraced)
    assert tree(spans) == stages("pipeline ModularPipeline", "vae.decode")
