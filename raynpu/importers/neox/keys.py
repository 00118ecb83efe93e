"""The keys of GPT-NeoX that are not mapped, as patterns, each with its reason."""

IGNORED = {
    "raynpu lays the model out itself": "output_layer_parallelism partition_activations checkpoint_num_layers "
    "synchronize_each_layer contiguous_checkpointing deepspeed_activation_checkpointing pipe_partition_method "
    "distributed_backend",
    "raynpu chooses its own kernels": "scaled_*softmax_fusion *norm_fusion rope_fusion bias_dropout_fusion "
    "use_flashattn_swiglu te_columnparallel te_rowparallel te_layernorm_mlp te_mha fp16.fp16 fp16.auto_cast",
    "bf16 needs no loss scale": "bf16.bf16 bf16.*loss_scale* bf16.initial_scale_power bf16.hysteresis",
    "the engine fixes the precision of gradient sums": "fp32_allreduce data_types.grad_accum_dtype",
    "ZeRO's tuning goes in engine.deepspeed_config": " ".join(
        f"zero_optimization.{name}"
        for name in ("allgather_*", "overlap_comm", "reduce_*", "contiguous_gradients", "load_from_fp32_weights")
    ),
    "raynpu has its own logs, in the run folder and MLflow": "steps_per_print wall_clock_breakdown log_grad_norm "
    "log_dir tensorboard_dir use_wandb wandb_* use_comet comet_* comment deepspeed_extra_args.comms_logger.*",
    "profiling is set with profile.steps": "profile* memory_profiling*",
    "raynpu sizes and pins offloaded memory itself": "zero_optimization.offload_*.*",
    "raynpu starts the workers": "hostfile launcher deepspeed_slurm",
    "checkpoints are verified by checksum": "checkpoint_validation_with_forward_pass",
    "`raynpu generate` takes its own options": "text_gen_type maximum_tokens temperature top_p top_k recompute "
    "num_samples prompt_end sample_input_file sample_output_file",
    "score a test set with `raynpu evaluate RUN data.val=...`": "test_data_paths test_data_weights",
    "every validation corpus is scored, and has a loss of its own": "valid_data_weights",
}

# Refused when switched on.
REFUSED = {
    "raynpu builds dense transformers with full attention only": "sparsity_config* gmlp_attn_dim mamba_* rwkv_* "
    "moe_* sliding_window_width",
    "raynpu has no fp8": "te_fp8_*",
    "raynpu has no 8-bit optimizer": "use_bnb_optimizer",
    "raynpu has no muP": "use_mup mup_* coord_check",
    "raynpu reads no NeoX checkpoint; convert it with NeoX's tools/ckpts/convert_neox_to_hf.py, and set "
    "train.init_from": "finetune override_lr_scheduler",
    "raynpu does not weigh by documents; state train_data_weights": "weight_by_num_documents",
}
