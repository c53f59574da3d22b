import pytest

from nbenv._base.redaction import mask_secrets

KEY = "0123456789abcdef0123456789abcdef01234567"
# Where the line itself says that a secret follows, even a weak one is masked.
NAMED = [
    *("wandb login --relogin @", "!wandb login @", "wandb login --host=https://a.invalid --relogin @"),
    *("python t.py --hf_token  @", "!huggingface-cli login --token @", "!ngrok config add-authtoken @"),
    *("AWS_SECRET_ACCESS_KEY = @", "WANDB_API_KEY: @", "password:   @", "%env HF_TOKEN=@", "%env HF_TOKEN @"),
    *("aws configure set aws_secret_access_key @", "!kaggle config set -n key -v @", "export KEY='@'"),
    *("curl -H 'X-Api-Key: @'", "curl -H 'Authorization: Bearer @'", 'curl -H "Authorization: Basic @"'),
    *(
        "curl -u jane:@",
        "curl -sL --user 'jane:@' https://a.invalid",
        "docker login -u jane -p @",
        "sshpass -p @ ssh a",
    ),
    *("https://a.invalid/c?sig=@", "https://a.invalid/c?a=1&X-Amz-Signature=@&b=2", "https://a.invalid/?token=@"),
    *('login("@")', "huggingface_hub.login(token='@')", 'wandb.login(key="@")', 'smtp.login("jane", "@")'),
    *('os.environ["KEY"] = "@"', "os.environ['WANDB_API_KEY']='@'", 'os.environ.setdefault("HF_TOKEN", "@")'),
    *('client = OpenAI(api_key="@")', 'API_KEY: str = "@"', 'headers = {"x-api-key": "@"}', 'token = r"@"'),
    *('requests.get(url, auth=("jane", "@"))', 'env.secret("HF_TOKEN", default="@")', 'password = "@'),
    *('ngrok.set_auth_token("@")', 'echo "{\\"password\\":\\"@\\"}"', 'API_KEY = """@"""'),
]
# Here the name is an everyday one, and the value has to look like a key.
EVERYDAY = ["""echo '{"username":"u","key":"@"}' > kaggle.json""", 'key = "@"', 'run(openai_key="@")', "key: @"]
HARMLESS = [
    *("sorted(names, key=len)", "best = max(runs, key=lambda run: run.score)", "key = jax.random.PRNGKey(0)"),
    *("key, subkey = jax.random.split(key)", "for key, value in config.items():", 'if key == "label": pass'),
    *("tokenizer.pad_token = tokenizer.eos_token", 'tokenizer.pad_token = "[PAD]"', 'add(eos_token="<|end|>")'),
    *('login(token=userdata.get("HF_TOKEN"))', 'wandb.login(key=os.environ["WANDB_API_KEY"])', "login(token=token)"),
    *('os.environ["HF_TOKEN"] = env.secret("HF_TOKEN")', "password = getpass()", "def check(token: str, key: int):"),
    *("from huggingface_hub import login as sign_in", "from huggingface_hub import login  # once", "login()"),
    *('df.to_hdf("a.h5", key="train")', "generate(max_new_tokens=50, pad_token_id=0)", "use_auth_token=True"),
    *("!python train.py --tokenizer bert --max_tokens 5", "!hf auth login --token $HF_TOKEN", "!wandb login {key}"),
    *(
        "mkdir -p runs && docker run -u 1000:1000 -p 8888:8888 image",
        "sig = inspect.signature(f)",
        "token_ids = [1, 2]",
    ),
    *("KeyError: 'label'", "CredentialError: none was found", "https://a.invalid/c?design=flat", "token = 5"),
    *('token_type = "word"', "client = OpenAI(api_key=API_KEY)", "!huggingface-cli login", "docker login ghcr.io"),
]


@pytest.mark.parametrize(
    ("line", "secret"),
    [*((line, secret) for line in NAMED for secret in (KEY, "hunter2")), *((line, KEY) for line in EVERYDAY)],
)
def test_a_secret_is_masked_and_what_leads_up_to_it_is_kept(line, secret):
    masked = mask_secrets(line.replace("@", secret))
    assert secret[:7] not in masked
    assert "***" in masked
    assert masked.startswith(line.partition("@")[0].rstrip("\\\"'r"))
    assert mask_secrets(masked) == masked


@pytest.mark.parametrize("line", HARMLESS)
def test_ordinary_code_stays_readable(line):
    assert mask_secrets(line) == line


def test_a_well_known_token_needs_no_name():
    assert mask_secrets(f'connect("hf_{"a" * 34}", "hf_small")') == 'connect("***", "hf_small")'


def test_a_long_value_is_masked_to_its_end():
    assert mask_secrets(f"TOKEN={KEY * 200} train") == "TOKEN=*** train"
