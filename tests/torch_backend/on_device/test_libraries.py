"""transformers and peft on the device. The published models need ANYGPU_TEST_FULL."""

import copy
import os

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

FULL = bool(os.environ.get("ANYGPU_TEST_FULL"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
published = pytest.mark.skipif(not FULL, reason="needs ANYGPU_TEST_FULL")


def tiny():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 20}
    config = transformers.LlamaConfig(num_attention_heads=2, num_key_value_heads=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def smol():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.mark.parametrize(("make", "steps"), [(tiny, 4), pytest.param(smol, 20, marks=published)])
def test_trainer_with_a_lora_follows_the_cpu_and_resumes(make, steps, tmp_path):
    ids = torch.randint(20, (3, 5))
    adapted = peft.get_peft_model(make(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    options = {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "weight_decay": 0.01}
    options |= {"max_steps": steps, "save_steps": steps // 2, "logging_steps": 1, "report_to": []}

    def losses(resume=None):
        model, data = copy.deepcopy(adapted), [{"input_ids": x, "labels": x} for x in ids]
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, **options), train_dataset=data
        )
        trainer.train(resume_from_checkpoint=resume)
        assert model.device.type == "anygpu"
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    got, resumed = losses(), losses(str(tmp_path / f"checkpoint-{steps // 2}"))
    optimizer, wanted = torch.optim.AdamW(adapted.parameters(), 1e-3), []
    for _ in range(steps):
        loss = adapted(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapted.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        wanted.append(loss.item())
    assert_close([got, resumed], [wanted, wanted], rtol=1e-3, atol=0)


def test_trainer_takes_bfloat16(tmp_path):
    model, ids, seen = tiny(), torch.randint(20, (3, 5)), []
    wanted = model(ids, labels=ids).loss.item()
    model.lm_head.register_forward_hook(lambda module, inputs, result: seen.append(result.dtype))
    options = transformers.TrainingArguments(tmp_path, bf16=True, max_steps=1, save_strategy="no")
    data = [{"input_ids": x, "labels": x} for x in ids]
    loss = transformers.Trainer(model, options, train_dataset=data).train().training_loss
    assert (seen, loss) == ([torch.bfloat16], pytest.approx(wanted, rel=0.01))


def test_trainer_passes_over_another_accelerator(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.training_args, "is_torch_mps_available", lambda: True)
    options = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=3)
    assert (options.device.type, options.train_batch_size) == ("anygpu", 3)


def test_a_loaded_model_can_switch_to_training(tmp_path):
    tiny().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="anygpu")
    assert model.train().device.type == "anygpu"


@published
def test_a_pipeline_generates():
    def reply(device):
        pipeline = transformers.pipeline("text-generation", smol(), tokenizer=SMOL, device=device)
        assert pipeline.model.device.type == device
        return pipeline("The capital of France is", max_new_tokens=6, do_sample=False)

    assert reply("anygpu") == reply("cpu")


@published
def test_whisper_transcribes_as_on_the_cpu():
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    features = torch.randn(1, 80, 3000).cumsum(-1).sin()
    wanted = model.generate(features, max_new_tokens=6)
    assert torch.equal(
        model.to("anygpu").generate(features.to("anygpu"), max_new_tokens=6).cpu(), wanted
    )
