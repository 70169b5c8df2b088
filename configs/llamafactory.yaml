# LoRA on Qwen2.5-VL with LLaMA-Factory. Only the deepspeed line is freestep's.
#   FORCE_TORCHRUN=1 llamafactory-cli train configs/llamafactory.yaml dataset=NAME dataset_dir=FOLDER
deepspeed: configs/trainer_zero3.json

model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
template: qwen2_vl
stage: sft
do_train: true
finetuning_type: lora
lora_target: all
freeze_vision_tower: false
output_dir: finetuned
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
learning_rate: 1.0e-4
num_train_epochs: 3
bf16: true
