import json

import pytest

from tests.support import DOUBLE, store_winner, tuner, tuner_json
from tuner import templates
from tuner.workloads import input_file, shapes, sources

CLEAN = "m,n,k\n16,4096,1024\n1,64,8192\n16,4096,1024\n"
MISSES = """\
{"kernel": "gemm", "shape": {"m": 8, "n": 16, "k": 32}, "count": 3}
{"kernel": "attn-varlen", "shape": {"tokens": 9, "seqs": 2, "max": 7, "h": 2, "d": 16}, "count": 1}
{"kernel": "double", "shape": {"n": 5}, "count": 2}
{"kernel": "gemm", "shape": {"k": 32, "n": 16, "m": 8}, "count": 4}
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, kernel="gemm", *more):
        (tmp_path / "f.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tuner("shapes", "--shapes", "f.csv", "--json", *(("--kernel", kernel) if kernel else ()), *more)

    return run


def rows(result):
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def expected(kernel, counts):
    return [{"shape": shapes.parse(templates.load(kernel), text), "count": count} for text, count in counts.items()]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *(CLEAN.replace(",", delimiter) for delimiter in (";", "\t", " , ", " ", "|")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n,,\n", ",\n")),
        *(CLEAN.replace("4096", size) for size in ("4096.0", '"4,096"', '"4,096.00"', "4\u202f096", "4.096e3")),
        *(CLEAN.replace(",", ";").replace("4096", size) for size in ("4,096", "4096,0", "4.096,00")),
        *(title + CLEAN for title in ("Shapes for M, N, K\n\n", "sweep over b m n k\n", "sep=,\n", "# ", "[v2],,\n")),
        "Größen,K,N,M (tokens)\né,1024,4096,16\n,8192,64,1\nx,1024,4096,16\nTotal,10240,8256,33\n".encode("cp1252"),
        *(CLEAN.replace(",", ";").replace("4096", size).encode("cp1252") for size in ("4\xa0096", "4\u2019096")),
        CLEAN.replace("\n", "\xa0\n").encode("cp1252"),
        "16\xd74096\xd71024\n1 \xd7 64 \xd7 8192\n16x4096x1024".encode("cp1252"),
        'note,m,n,k,calls\n"a\n# b, c",16,4096,1024,2\n#2,3,4\nx,1,64,8192,\n',
        "m,n,k\n16,4096,1024\nDecode\n\ufeffk,n,m\n8192,64,1\n1024,4096,16",
        "kernel,shape,m,n,k\nCijk,qkv,16,4096,1024\nCijk,o,1,64,8192\nCijk,qkv,16,4096,1024\n",
        'shape,count\n16x4096x1024,2\n"m=1,n=64,k=8192",1\n',
        "My shapes\n16x4096x1024\nm=1,n=64,k=8192  # decode\n16 x 4096 x 1024\n",
        '[{"M": 16.0, "N": "4,096", "K": 1024, "count": 2}, {"m": 1, "n": 64, "k": 8192, "bias": null}]',
        '{"shapes": ["16x4096x1024", {"shape": "1x64x8192"}, {"shape": {"m": 16, "n": 4096, "k": 1024}}]}',
    ],
)
def test_a_messy_file_reads_as_a_clean_one(read, content):
    assert rows(read(content)) == expected("gemm", {"16x4096x1024": 2, "1x64x8192": 1})


@pytest.mark.parametrize(
    ("content", "shape"),
    [
        (
            "gfx,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,splitK,us\n"
            "gfx950,2,3,4,True,torch.bfloat16,torch.float32,False,False,13,7.9",
            "2x3x4,bias=1,out=fp32",
        ),
        ("M,N,K,dtype,scaleAB\n2,3,4,torch.float8_e4m3fnuz,True", "2x3x4,dtype=fp8,scales=tensor"),
        ("M,N,K,q_dtype_w\n2, 3, 4,torch.int8", "2x3x4,dtype=int8,scales=row"),
        ("B,M,N,K\n5, 2, 3, 4", "2x3x4,b=5"),
        ("M,K,N,Bias\n2,4,3,", "2x3x4"),
        ("M,K,N,Bias\n2,4,3,3", "2x3x4,bias=1"),
        ("GemmAndBiasTunableOp_BFloat16_TN,tn_3072_129_4096_ld_4096_4096_3072", "129x3072x4096,bias=1"),
        ("Validator,PT_VERSION,2.7\nGemmTunableOp_float_NT,nt_3_2_4,Default,1.5", "2x3x4,layout=tn,dtype=fp32"),
        ("GemmStridedBatchedTunableOp_Half_NN,nn_3_2_4_B_5_ld_3_4_3", "2x3x4,b=5,layout=nn,dtype=fp16"),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_Half_TN,tn_3_2_4_ld_4_4_3_rw_1_bias_None",
            "2x3x4,dtype=fp8,out=fp16,scales=row",
        ),
        ('{"dtype": "half", "shapes": [{"m": 2, "n": 3, "k": 4}]}', "2x3x4,dtype=fp16"),
    ],
)
def test_other_tools_files(read, content, shape):
    result = read(content)
    assert (rows(result), result.stderr) == (expected("gemm", {shape: 1}), "")


def test_intels_reports(read):
    result = read(
        "Z,H,N_CTX,D_HEAD,CAUSAL,MODE,Triton-GB/s,triton-TFlops-min,Triton-TFlops,Triton-CV,datetime,run_counter\n"
        + "".join(f"2,16,512,64,True,{mode},1.5,2.5,3.5,0.1,2025-01-02 03:04,1\n" for mode in ("fwd", "bwd", "fwd")),
        "attn",
    )
    assert rows(result) == expected("attn", {"2x16x512x64,causal=1": 2})
    assert "line 3: left out" in result.stderr
    flex = "Z,H_q,H_kv,N_CTX_q,N_CTX_kv,D_HEAD_qk,D_HEAD_v\n1,8,2,4,512,192,128"
    assert rows(read(flex, "attn")) == expected("attn", {"h=8,hkv=2,sq=4,sk=512,d=192,dv=128": 1})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("m,n,k,bais\n2,3,4,1\n2,3,4,1", "line 2 and 1 more: ignored bais"),
        ("dtype,fp16\nm,n,k\n2,3,4", "line 1: skipped as a title"),
        ("m,n,k,bias\n2,3,4", "line 2: fewer cells"),
        ("m,n,k\n#5,6,7\n2,3,4", "line 2: skipped as a comment"),
        ("GemmTunableOp_double_TN,tn_5_6_7\nGemmTunableOp_BFloat16_TN,tn_3_2_4", "line 1: left out"),
    ],
)
def test_what_is_skipped_gets_a_note(read, content, words):
    result = read(content)
    assert [row["shape"] for row in rows(result)] == [shapes.parse(templates.load("gemm"), "2x3x4")]
    (note,) = result.stderr.splitlines()
    assert f"f.csv, {words}" in note


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("2,3,4\n5,6,7", "line 1: there is no header"),
        ("2,3,4\nm,n,k\n5,6,7", "line 1: this row comes before the header"),
        ("m,n\n\n2,3", "line 3: the gemm shape lacks k"),
        ("m,n,k\n2,3,4\n4,096,3,4", "line 3: 4 cells under 3 headings"),
        ("m,n,k,bias\n8,192,3,4,\n2,3,4,", "line 2: 5 cells under 4 headings"),
        ("m,n,k,us\n4,096,3,4", "line 2: n=096 looks like"),
        ("m,n,k\n1.000,3,4", "line 2: m=1.000 could be 1000 or 1"),
        ("m;n;k\n128,000;3;4", "line 2: m=128,000 could be"),
        ("m,n,k\n2,1.28E+05,4", "line 2: n=1.28E+05 may have been rounded"),
        ("m,n,k\n2.5,3,4", "line 2: m=2.5 is not valid"),
        ("m,n,k\n2,3,4\n#N/A,3,4", "line 3: m=#N/A"),
        ("m,n,k\n2,3,4\n5;6;7", "line 3: m=5;6;7"),
        ("m,n,k,M\n2,3,4,5", "line 2: m and M both give m"),
        ("m,n,k,count\n2,3,4,-1", "line 2: count=-1"),
        ("m,n,k,transA\n2,3,4,T", "line 2: transA means"),
        ('m,n,k,note\n2,3,4,"a\n5,6,7,b', "line 2: cannot read this row"),
        ('[\n{"m": 2, "n": 3, "k": 4},\n{"m": 2, "n": 3, "k": 4, "k": 5}]', "line 3: k and k both give k"),
        ('{"results": [\n\n{"shape": {"m": 2, "n": 3, "k": 4, "h": 1}}]}', "line 3: unknown gemm shape key 'h'"),
        ('{"m": 2, "n": 3, "k": 4}\n{"m": 2,\n{"m": 2, "n": 3, "k": 4}', "line 2: not valid JSON"),
        ('{"m": [2, 3], "n": 3, "k": 4}', "line 1: m holds several values"),
        ("[[2, 3, 4]]", "line 1: bare sizes"),
        pytest.param("[" * 100_000, "line 1: this JSON is nested too deeply", id="deep"),
        ("GemmTunableOp_Half_TN,tn_3_2", "line 1: cannot read this row"),
        ("m,n,k,act\n2,3,4,gélu".encode("cp1252"), "line 2: act=g\ufffdlu has a character that is not UTF-8"),
        ("m,n,k\n128\u2013256,3,4".encode("cp1252"), "line 2: m=128\ufffd256 is not valid"),
        ("M,N,K\n", "holds no shapes"),
        ("", "holds no shapes"),
        (b"PK\x03\x04", "is not a text file"),
    ],
)
def test_what_is_ambiguous_names_the_file_and_line(read, content, words):
    result = read(content)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (2, "")
    assert line.startswith("error: f.csv")
    assert words in line


def test_limits(read, monkeypatch):
    assert "16 MiB" in read(b"1" * (input_file.MAX_BYTES + 1)).stderr
    assert "500,000 lines" in read("m,n,k\n" + "1,1,1\n" * input_file.MAX_LINES).stderr
    monkeypatch.setattr(sources, "MAX_SHAPES", 1)
    assert "f.csv passes the limit" in read(CLEAN).stderr


def test_a_miss_log(read):
    result = read(MISSES)
    assert rows(result) == expected("gemm", {"8x16x32": 7})
    (note,) = result.stderr.splitlines()
    assert "attn-varlen, double" in note
    assert rows(read(MISSES, DOUBLE)) == [{"shape": {"n": 5}, "count": 2}]
    result = read(MISSES, None)
    assert [(row["kernel"], row["count"]) for row in rows(result)] == [("gemm", 7), ("attn-varlen", 1)]
    assert "left out the rows of double" in result.stderr
    assert "give --kernel" in read(CLEAN, None).stderr


@pytest.mark.parametrize("kernel", [None, "attn", "attn-varlen", "attn-decode", "attn-sparse", "gemm"])
def test_our_own_json_reads_back(read, kernel):
    first = read(json.dumps(templates.load(kernel).example) if kernel else MISSES, kernel)
    assert rows(read(first.stdout, kernel)) == rows(first)


def test_best_reads_back_with_its_sample(read):
    shape = shapes.parse(template := templates.load("attn-varlen"), "h=2,d=16,lengths=5/0/9")
    store_winner("t.db", shape, {"B": 1}, kernel=template.name, rules=shapes.key_rules(template))
    result = read(json.dumps(tuner_json("best", "--db", "t.db")), None)
    assert (rows(result), result.stderr) == ([{"kernel": template.name, "shape": shape, "count": 1}], "")


def test_sources_add_up(read):
    result = read(CLEAN, "gemm", "--shapes", "f.csv", "--shape", "1x64x8192")
    assert rows(result) == expected("gemm", {"1x64x8192": 3, "16x4096x1024": 4})
    assert "m=16,n=4096,k=1024" in tuner("shapes", "--kernel", "gemm", "--shapes", "f.csv").stdout
    assert "cannot read none.csv" in read(CLEAN, "gemm", "--shapes", "none.csv").stderr
    assert "add --shape" in tuner("search", "--kernel", "gemm", "--device", "cpu").stderr


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (
            "a8w8_tuned_gemm.csv",
            "B,M,N,K,kernelName\n1,2,3,4,x",
            "file's name says a8w8: add a dtype column, with fp8 or",
        ),
        ("dsv3_A4W4_blockscale.csv", "M,N,K\n2,3,4", "says a4w4: no built-in kernel takes 4 bits"),
        ("llama70B_untuned_gemm.csv", "M,N,K\n2,3,4", "states no dtype"),
        ("gemm-fp16.txt", "2x3x4", "read as bf16, but the file's name says fp16"),
        ("f.csv", "M,N,K,kernelName\n2,3,4,a8w8_rowwise_256x32", "kernel's name says a8w8"),
        ("a8w8_blockscale.csv", "M,N,K,q_dtype_w\n2,3,4,torch.int8", "says blockscale"),
        ("a8w8_blockscale.csv", "M,N,K,dtype,scales\n2,3,4,fp8,block", None),
        ("a8w8_tuned_gemm.csv", "M,N,K,dtype\n2,3,4,int8", None),
        ("bf16_gemm_fp32_out.csv", "M,N,K,kernelName\n2,3,4,bf16gemm_fp32bf16", None),
        ("print8.csv", "M,N,K\n2,3,4", None),
    ],
)
def test_a_name_that_suggests_another_dtype_gets_a_note(tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    result = tuner("shapes", "--kernel", "gemm", "--shapes", tmp_path / name, "--json")
    assert len(rows(result)) == 1
    assert words in result.stderr if words else not result.stderr
