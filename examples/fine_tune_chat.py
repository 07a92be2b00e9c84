"""Fine-tune SmolLM2-135M-Instruct to call tools, on a ShareGPT file, with TRL and packing.

    python examples/fine_tune_chat.py --tiny
    torchrun --nproc-per-node 2 examples/fine_tune_chat.py chats/*.jsonl

Rows have `conversations` (roles human, gpt, function_call and observation) and `tools`. With no files, it writes one
about a calculator. Run it again with `--resume` to go on from the last checkpoint.
"""

import argparse
import json
import random
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import SFTConfig

import torch_loaders as tl
from torch_loaders.trl import SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The model's own template leaves out tools and tool calls, which tokenize_chat refuses. This one adds them.
TEMPLATE = """
{%- if tools %}{{ '<|im_start|>system\nTools: ' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""


def write_calculator_chats(path):
    numbers = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
    tools = json.dumps([{"name": "multiply", "description": "The product of a and b", "parameters": numbers}])
    rng, lines = random.Random(0), []
    for _ in range(400):
        a, b = rng.randint(2, 99), rng.randint(2, 99)
        turns = [
            ("human", f"What is {a} times {b}?"),
            ("function_call", json.dumps({"name": "multiply", "arguments": {"a": a, "b": b}})),
            ("observation", str(a * b)),
            ("gpt", f"It is {a * b}."),
        ]
        lines.append(json.dumps({"conversations": [{"from": f, "value": v} for f, v in turns], "tools": tools}) + "\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(lines))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--tiny", action="store_true", help="a small untrained model, for a quick look on a CPU")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=512, help="the tokens in a packed row")
    parser.add_argument("--output", default="checkpoints/fine_tune_chat")
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args()

    arguments = SFTConfig(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=1,
        learning_rate=1e-2 if options.tiny else 5e-5,
        packing=True,
        max_length=options.length,
        logging_steps=2,
        save_steps=10,
        save_total_limit=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        report_to=[],
        disable_tqdm=True,
    )
    made = Path(options.output, "calculator.jsonl")
    with arguments.main_process_first():
        files = options.files or (made if made.exists() else write_calculator_chats(made))

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = TEMPLATE
    rows = tl.read_jsonl(files).tokenize_chat(tokenizer, "conversations").cache()
    print(rows.head(1))  # with the tokens that carry loss

    set_seed(0)
    if options.tiny:
        sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
        config = AutoConfig.from_pretrained(MODEL, num_attention_heads=2, num_key_value_heads=2, **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    trainer = SFTTrainer(model, arguments, train_dataset=rows.shuffle(0), processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=options.resume)
    return trainer.state.log_history


if __name__ == "__main__":
    main()
