"""What the journal keeps of a cell's first line and of an error's message."""

import random
import string

import pytest

from nbenv._record.cell_watcher import first_line
from nbenv._record.harmless_text import harmless_error

PLACES = [
    *("x = 1  # 密钥KEY", 'f("é/éKEY.txt")', "if a: !tool -pKEY"),
    *(
        'user, password = "me", "KEY"',
        'hf_token = ("KEY")',
        'pw = "KEY"',
        'g = Github("KEY")',
        "co = cohere.Client('KEY')",
    ),
    *(
        'bot = TeleBot("123456789:AAHKEY")',
        'post("https://hooks.slack.com/services/T01/B01/KEY")',
        'x = f"{a}KEY"',
        "KEY",
    ),
    *(
        'env.stage("https://example.org/a.zip?rlkey=KEY&dl=1")',
        'connect("postgres://me:KEY@db.example.org/a")',
        "x = KEY",
    ),
    *(
        "!ngrok authtoken KEY",
        "!unzip -P KEY a.zip",
        "!mysql -uroot -pKEY",
        "!7z x -pKEY a.7z",
        "!tool --opt=KEY",
        "%env A=KEY",
    ),
    *(
        "!git clone https://KEY@github.com/a/b",
        "!echo 'KEY' > f",
        '!curl -H "X-Thing: KEY" a.org',
        "out = !tool KEY",
        "!KEY",
    ),
    *(
        'x = """KEY',
        "x = 1  # mine is KEY",
        "%%bash -s KEY",
        'f(b"KEY", 1)',
        '%time f("KEY")',
        "pip install -i https://a:KEY@b.org c",
    ),
    *(
        'd = {"a": ["KEY"]}',
        'x = "it\\"s KEY"',
        'get("a.org/v1/KEY/b.csv")',
        'get("https://KEY.m.example.org")',
        'f("KEY.json")',
    ),
]
MESSAGES = [
    "KEY",
    "'KEY'",
    "Incorrect key provided: KEY.",
    "401 for url: https://a.org/b?c=KEY",
    "bad {'k': 'KEY'}",
    "url: /v1/KEY?a=1",
]
KEYS = [
    *("Zq8xT3vLm9Rk2WpY7bNc", "0123456789abcdef0123456789abcdef", "550e8400-e29b-41d4-a716-446655440000"),
    *("wJalrXUtnFEMI/K7MDENG/bPxRfiCYzq", "qzxvwkrtplmnbghd", "ZQXTVLMRKWPYBNCD", "4111111111111111", "Tr0ub4dor"),
    *("abcd-efgh-ijkl-mnop", "c2VjcmV0LXZhbHVlLTE=", "ZqxTvLmRkWpYbNcDsAwE"),
]
READABLE = [
    *('env = nbenv.setup("mnist", model="bert-base-uncased")', "pixels = bytearray(b'x') * 200_000_000", "x = a % 3"),
    *('df = pd.read_csv("/content/drive/My Drive/events_2024.csv")  # all of it', 'torch.save(m, f"{folder}/last.pt")'),
    *("!python train.py --epochs 10 --lr=3e-4 -v > out.log 2>&1", "%pip install -q torch==2.9.0 transformers"),
    *(
        "!mkdir -p runs/a && tar -xzf a.tar.gz",
        'AutoModelForCausalLM.from_pretrained("google/gemma-2b")',
        "x = !ls data",
    ),
    *(
        '%time fit("adam", 1e-3)',
        'token = env.secret("HF_TOKEN")',
        'GPT2LMHeadModel(config).to("cuda")',
        'open("数据.csv")',
    ),
    *("loss = nn.MSELoss()(resnet50(x), y.float32)", 'sorted(rows, key=len, sep=", ")', "!unzip $NBENV_DATA_DIR/a.zip"),
]


@pytest.mark.parametrize("key", KEYS)
def test_a_key_is_kept_nowhere(key):
    lines = [first_line(place.replace("KEY", key)) for place in PLACES]
    messages = [harmless_error(ValueError(message.replace("KEY", key))) for message in MESSAGES]
    assert [text for text in (*lines, *messages) if key[:6] in text or key[-6:] in text] == []


@pytest.mark.parametrize(
    "line",
    [
        *('user, password = "me", "swordfish"', 'pw = "swordfish"', 'smtp.login("me", "swordfish")', 'f("swordfish2")'),
        *(
            "!unzip -P swordfish a.zip",
            "!mysql -pswordfish",
            "!ngrok authtoken swordfish",
            "%env DB_PASSWORD=swordfish",
        ),
        *('f("correct swordfish battery")', 'f("me:swordfish")', 'f("swordfish!")', 'get("https://a.org/swordfish")'),
    ],
)
def test_a_word_is_masked_where_it_may_be_a_password(line):
    assert "swordfish" not in first_line(line)


@pytest.mark.parametrize(
    "alphabet", [string.ascii_letters + string.digits, string.hexdigits[:16], string.ascii_lowercase]
)
def test_random_keys(alphabet):
    generator = random.Random(0)
    keys = ["".join(generator.choices(alphabet, k=length)) for length in (16, 20, 32, 40) for _ in range(200)]
    assert [key for key in keys if key in first_line(f'f("{key}")') + first_line(f"!tool {key}")] == []


@pytest.mark.parametrize("line", READABLE)
def test_ordinary_code_stays_readable(line):
    assert first_line(line) == line


def test_a_url_keeps_only_its_host():
    assert first_line('get("https://me:pw1@example.org:8080/a/b.zip?c=d")') == 'get("https://example.org:8080/***")'


@pytest.mark.parametrize(
    "message",
    [
        "loss is NaN",
        "mat1 and mat2 shapes cannot be multiplied (64x784 and 20x64)",
        "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 14.74 GiB",
        "[Errno 2] No such file or directory: '/content/data/train.csv'",
        "'NoneType' object has no attribute 'shape'",
        "can't convert cuda:0 device type tensor, so it doesn't work",
    ],
)
def test_ordinary_messages_stay_readable(message):
    assert harmless_error(RuntimeError(f"{message}\nand a second line")) == f"RuntimeError: {message}"


def test_an_error_with_a_huge_message_or_none():
    class Broken(Exception):
        def __str__(self):
            raise TypeError

    assert (harmless_error(Broken()), harmless_error(KeyboardInterrupt())) == ("Broken", "KeyboardInterrupt")
    assert len(harmless_error(ValueError("no " * 1_000_000))) < 250
