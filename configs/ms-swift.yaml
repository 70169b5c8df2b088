# LoRA on Qwen2.5-VL with ms-swift. Only the deepspeed line is freestep's.
#   NPROC_PER_NODE=8 swift sft configs/ms-swift.yaml --dataset data.jsonl
deepspeed: configs/trainer_zero3.json

model: Qwen/Qwen2.5-VL-7B-Instruct
tuner_type: lora
target_modules: all-linear
freeze_vit: false
output_dir: finetuned
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
learning_rate: 1.0e-4
num_train_epochs: 3
torch_dtype: bfloat16
