"""Tiny random models from transformers' configuration classes, by their model type and head."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"abcdefghijklmnopqrstuvw"]
SIDE = 64


def _each(value, names):
    return dict.fromkeys(names.split(), value)


SMALL = {
    **_each(32, "hidden_size d_model n_embd dim emb_dim embedding_size embedding_dim word_embed_proj_dim"),
    **_each(32, "pooler_hidden_size input_embedding_size output_embedding_size attention_hidden_size"),
    **_each(48, "intermediate_size d_ff n_inner hidden_dim d_inner ffn_dim dff ffn_hidden_size"),
    **_each(48, "encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size"),
    **_each(
        3, "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers"
    ),
    **_each(2, "num_attention_heads n_head n_heads num_heads num_key_value_heads num_experts_per_tok"),
    **_each(2, "encoder_attention_heads decoder_attention_heads"),
    **_each(4, "num_experts num_local_experts n_routed_experts"),
    **_each(16, "head_dim d_kv d_head"),
    **_each(64, "max_position_embeddings n_positions"),
    **_each(0.2, "initializer_range init_std"),
    **{"vocab_size": len(WORDS), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "rotary_dim": 8},
    **{"decoder_start_token_id": 2, "image_size": SIDE, "patch_size": 16},
}
STAGES = {"hidden_sizes": [12, 20, 24, 40], "depths": [1, 1, 2, 1]}
WINDOWS = {"embed_dim": 12, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4, "patch_size": 4}
OWN = {
    **_each(STAGES | {"embedding_size": 12}, "resnet"),
    **_each(STAGES | {"embedding_size": 12, "groups_width": 4}, "regnet"),
    **_each(STAGES | {"patch_size": 4}, "convnext convnextv2 poolformer"),
    **_each(WINDOWS, "swin swinv2"),
    **_each({"depth_multiplier": 0.25}, "mobilenet_v1 mobilenet_v2"),
    "segformer": STAGES | {"num_attention_heads": [1, 2, 2, 2], "decoder_hidden_size": 16},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    "longformer": {"attention_window": 8},
    "led": {
        "attention_window": 8,
        "max_encoder_position_embeddings": 64,
        "max_decoder_position_embeddings": 64,
    },
    "big_bird": {"attention_type": "original_full"},
    "codegen": {"n_head": 4},
    "funnel": {"block_sizes": [3]},
    "mobilebert": {"intra_bottleneck_size": 32, "true_hidden_size": 32},
    "yolos": {"image_size": [SIDE, SIDE], "num_detection_tokens": 5},
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "pvt": STAGES | {"num_attention_heads": [1, 2, 2, 2]},
    "cvt": {"embed_dim": [12, 20, 24], "num_heads": [1, 2, 2], "depth": [1, 2, 3]},
    "luke": {"entity_vocab_size": 8},
    "focalnet": {"embed_dim": 12, "patch_size": 4},
    "glpn": STAGES | {"num_attention_heads": [1, 2, 2, 2], "decoder_hidden_size": 16},
}

# For each task: the head, its settings and the model types.
KINDS = {
    "classes": ("SequenceClassification", {"num_labels": 3}),
    "labels": ("SequenceClassification", {"num_labels": 3, "problem_type": "multi_label_classification"}),
    "regression": ("SequenceClassification", {"num_labels": 2, "problem_type": "regression"}),
    "similarity": ("SequenceClassification", {"num_labels": 1}),
    "tags": ("TokenClassification", {"num_labels": 4}),
    "spans": ("QuestionAnswering", {}),
    "next_token": ("CausalLM", {}),
    "sequence_to_sequence": ("Seq2SeqLM", {}),
    "embedding": ("", {}),
    "pictures": ("ImageClassification", {"num_labels": 3}),
    "picture embedding": ("", {}),
    "dense": ("SemanticSegmentation", {"num_labels": 3}),
    "detection": ("ObjectDetection", {"num_labels": 3}),
    "depth": ("DepthEstimation", {}),
}
TASK_OF = {"pictures": "classes", "picture embedding": "embedding", "depth": "regression"}
TYPES = {
    "classes": "bert roberta albert electra deberta deberta-v2 fnet mbart bart t5 gpt2 llama xlnet funnel convbert "
    "longformer nystromformer squeezebert canine openai-gpt",
    "labels": "distilbert ernie mistral",
    "regression": "xlm-roberta mpnet qwen2",
    "similarity": "camembert megatron-bert rembert",
    "tags": "modernbert roformer mobilebert data2vec-text big_bird layoutlm",
    "spans": "bert roberta-prelayernorm xlm-roberta-xl luke",
    "next_token": "gpt2 gpt_neo gpt_neox gptj opt bloom falcon llama mixtral gemma gemma2 phi phi3 qwen3 qwen2_moe "
    "olmo stablelm starcoder2 mamba rwkv mpt codegen gpt_bigcode xglm cohere granite biogpt",
    "sequence_to_sequence": "t5 mt5 bart mbart marian pegasus m2m_100 blenderbot-small led longt5",
    "embedding": "bert mpnet",
    "pictures": "vit deit beit swin swinv2 resnet regnet convnext convnextv2 poolformer mobilenet_v1 mobilenet_v2 "
    "dinov2_with_registers focalnet",
    "picture embedding": "dinov2 vit_msn",
    "dense": "segformer mobilenet_v2",
    "detection": "yolos",
    "depth": "glpn",
}
FURTHER_TYPES = {
    "classes": "xlm mra yoso plbart",
    "labels": "gemma3_text",
    "tags": "esm",
    "spans": "splinter",
    "next_token": "olmo2 smollm3 persimmon ctrl qwen3_moe nemotron",
    "sequence_to_sequence": "umt5 mvp",
    "pictures": "ijepa data2vec-vision pvt cvt",
    "picture embedding": "vit_mae",
}
ADAPTERS = [
    ("classes", "bert", "lora"),
    ("classes", "roberta", "lora on embeddings"),
    ("classes", "bert", "prompt"),
    ("next_token", "gpt2", "prompt"),
    ("next_token", "llama", "prefix"),
    ("next_token", "llama", "ia3"),
    ("sequence_to_sequence", "t5", "lora"),
]


@dataclass(frozen=True)
class Architecture:
    kind: str
    model_type: str
    adapter: str = ""

    def __str__(self):
        return ", ".join(filter(None, (self.model_type, self.kind, self.adapter)))

    @property
    def task(self):
        return TASK_OF.get(self.kind, self.kind)

    @property
    def takes_pictures(self):
        return self.kind in (*TASK_OF, "dense", "detection")

    def model(self):
        head, settings = KINDS[self.kind]
        defaults = transformers.AutoConfig.for_model(self.model_type).to_dict()
        sizes = {name: value for name, value in SMALL.items() if name in defaults}
        config = transformers.AutoConfig.for_model(
            self.model_type, **sizes | OWN.get(self.model_type, {}) | settings
        )
        if not self.takes_pictures:
            config.pad_token_id = 1
        if (
            getattr(config, "is_encoder_decoder", False)
            and getattr(config, "decoder_start_token_id", None) is None
        ):
            config.decoder_start_token_id = 2
        torch.manual_seed(0)
        model = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel").from_config(config)
        if self.takes_pictures:  # Untrained batch norms would let the signal fade to nothing.
            for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
                norm.momentum = 1.0
            with torch.no_grad():
                model.train()(torch.stack(self.examples()))
        return (self._adapted(model) if self.adapter else model).eval()

    def _adapted(self, model):
        import peft

        task = {"task_type": "SEQ_CLS" if self.kind == "classes" else "CAUSAL_LM"}
        config = {
            "lora": lambda: peft.LoraConfig(init_lora_weights=False),
            "lora on embeddings": lambda: peft.LoraConfig(
                target_modules=["word_embeddings"], init_lora_weights=False
            ),
            "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, **task),
            "prefix": lambda: peft.PrefixTuningConfig(num_virtual_tokens=3, **task),
            "ia3": lambda: peft.IA3Config(init_ia3_weights=False, **task),
        }[self.adapter]()
        return peft.get_peft_model(model, config)

    def examples(self):
        rng = np.random.default_rng(0)
        if self.takes_pictures:
            coarse = torch.tensor(rng.normal(size=(24, 3, 8, 8))).float()
            return list(torch.nn.functional.interpolate(coarse, SIDE, mode="bilinear"))
        texts = [" ".join(rng.choice(WORDS[5:], 4 + 3 * (i % 3))) for i in range(48)]
        is_pair = self.kind in ("similarity", "spans", "sequence_to_sequence")
        return (
            list(zip(texts, [text[: 5 + 2 * (i % 2)] for i, text in enumerate(texts[::-1])], strict=True))
            if is_pair
            else texts
        )


@functools.cache
def tokenizer(is_causal):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    single, pair = ("<s> $A", "<s> $A $B") if is_causal else ("<s> $A </s>", "<s> $A </s> $B </s>")
    core.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 2)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    special |= {} if is_causal else {"pad_token": "<pad>", "mask_token": "<mask>", "sep_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_input_names=["input_ids", "attention_mask"], **special
    )


def listed(types):
    return [Architecture(kind, name) for kind, names in types.items() for name in names.split()]


ALL = listed(TYPES) + listed(FURTHER_TYPES) + [Architecture(*each) for each in ADAPTERS]
