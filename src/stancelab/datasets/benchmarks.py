"""The URLs and checksums of the benchmarks' files, which are downloaded on first use."""

from dataclasses import dataclass, field
from os.path import commonpath
from pathlib import Path

from stancelab.errors import StanceError, get_first_line
from stancelab.utils.cache import get_data_directory
from stancelab.utils.console import suppress_logs
from stancelab.utils.hashing import compute_checksum

_SEMEVAL_URL = "https://raw.githubusercontent.com/BinLiang-NLP/TPDG/de8ff47b3478e40344cc26090a7a74e95c186f06/data/"
_NLPCC_URL = (
    "https://raw.githubusercontent.com/JDwangmo/weiboStanceDetection/3a5196d31c4748334330e16a819e85041a04e17d/"
    "Stance%20Detection%20in%20Chinese%20Microblogs/"
)
_NLPCC_GOLD_URL = _NLPCC_URL + "NLPCC_2016_Stance_Detection_gold/"
_ZERO_STANCE_URL = "https://raw.githubusercontent.com/chenyez/ZeroStance/96aa950ae54f3c8d0068c2d396d3c5a741fbbe8f/data/"
_CSV_URL_BY_BENCHMARK = {
    "pstance": _ZERO_STANCE_URL + "pstance/",
    "covid19": _ZERO_STANCE_URL + "covid19/",
    "vast": "https://raw.githubusercontent.com/chenyez/TTS/1231ed934fc1780cafd2405c331151d2822af578/TTS_zeroshot/data/",
    "cstance": "https://raw.githubusercontent.com/chenyez/C-STANCE/f1e99fc5b49e517ac90fbdf1bd19a5f254958809/"
    "c_stance_dataset/subtaskA/",
}
_MTCSD_URL = "https://raw.githubusercontent.com/nfq729/MT-CSD/0707ec6372e747f59ada31f2301614413438e120/data/"
# By target: its directory, and the checksums of its files.
_MTCSD_SOURCES = {
    "Joe Biden": (
        "Biden",
        {
            "text.csv": "b57ad3898c274604e219c4b3ca4698a0c33d51feb81b68b6b8724a6cee23a3c3",
            "train.json": "0278d68316863ed0de30d71ed9e419346ea6abede606e50fc7d91ef56b5c908d",
            "valid.json": "d71f23d9ac38bda25bd695c0ed46c56088ddefdb84d25ecaf53a18c04397be3b",
            "test.json": "2b37035ab01e9c0965fef509ef5121bb6b2fec4803eed5bf8f782e2d6c602c28",
        },
    ),
    "Bitcoin": (
        "Bitcoin",
        {
            "text.csv": "e72dd1524688a3727b6354a9bcefeb34102eafec3fcefabed1c9cc20eb8db16f",
            "train.json": "5f0fecfeae904cceab33a0471f944d488802b4ade6bf1191a1eb6187856824eb",
            "valid.json": "5ccf356d422cfa3a067f3c762c0e7446b2b98b701e47ef89e732f119416346da",
            "test.json": "40168bf9875851fb24bd526256bb7fafa766bfb26f215a1b59e42cd66eb6f0fa",
        },
    ),
    "SpaceX": (
        "SpaceX",
        {
            "text.csv": "6017f346cf8638fecd043ee597116784fb4708ec005faab58fff97522725fb2c",
            "train.json": "f38c086497fc513736bb3f07ff464772b34981362efc56061cc2b0b2e02ee696",
            "valid.json": "f68ceb4120372a66003301543a65d4d7c086fc7bd5f86cdca59f1519ed8aab87",
            "test.json": "b64b6cf1e8aec425d8c891ae6e070e31e11b8b89fb8019a0cb677ea10f65ca8b",
        },
    ),
    "Tesla": (
        "Tesla",
        {
            "text.csv": "2b6cccef6ac68ae83193948266202a6c1aecde9f11c1014abc7ee15d79d38a49",
            "train.json": "36bdd74f7b0496f862d3433c17b872af03957da7ee473bf8ec73c1b0f50058e2",
            "valid.json": "b7d0246d4313dcab366ac81c9085711b3f867508917949a2285c820814617794",
            "test.json": "214e1ea7cec88b2d5bd54614a3185edd4599dab5a551a3af67424fdb7268a9b4",
        },
    ),
    "Donald Trump": (
        "Trump",
        {
            "text.csv": "504a0445a83efaa620784591c65e20d956842e30419556849e25338e7e103fcb",
            "train.json": "20c0a6a711c52e293af33ad2f9f0636194a270e413c3bd5c39ce0c649e9909ec",
            "valid.json": "0eb1de87f493c36e334250d6578f96ad42345201800c66c64da7c6c83c22db09",
            "test.json": "52631fe5ad668edba92a3a9c25dfc36ab06efc87116d953e326d85d34372e7df",
        },
    ),
}


@dataclass(frozen=True)
class BenchmarkFile:
    """A remote file of a benchmark, and the location of its local copy."""

    directory_name: str
    name: str
    base_url: str
    encoding: str
    sha256: str

    @property
    def path(self) -> Path:
        """The path of the local copy, which may not exist yet."""
        return get_data_directory() / self.directory_name / self.name

    @property
    def url(self) -> str:
        """The URL from which the file is downloaded."""
        return self.base_url + self.name


@dataclass(frozen=True)
class ConversationFile(BenchmarkFile):
    """A file of labels for the posts of threads about `target`, whose texts are in `text_file`."""

    target: str
    text_file: BenchmarkFile


@dataclass(frozen=True)
class Benchmark:
    """The files of a public data set, by split."""

    train: tuple[BenchmarkFile, ...]
    test: tuple[BenchmarkFile, ...]
    unlabelled: tuple[BenchmarkFile, ...] = ()
    dev: tuple[BenchmarkFile, ...] = ()
    # Maps a target's spelling in some of the files to its canonical name.
    target_aliases: dict[str, str] = field(default_factory=dict)
    # By subset name, the column name and the value that select test rows which are also scored separately.
    test_subsets: dict[str, tuple[str, str]] = field(default_factory=dict)

    @property
    def files(self) -> tuple[BenchmarkFile, ...]:
        """The files of all splits, and the text files that they refer to."""
        split_files = (*self.train, *self.dev, *self.test, *self.unlabelled)
        text_files = dict.fromkeys(file.text_file for file in split_files if isinstance(file, ConversationFile))
        return (*split_files, *text_files)


def _define_semeval_file(split: str, sha256: str) -> BenchmarkFile:
    return BenchmarkFile("semeval", f"{split}-all-annotations.txt", _SEMEVAL_URL, "cp1252", sha256)


def _define_nlpcc_sample_file(task: str, sha256: str) -> BenchmarkFile:
    return BenchmarkFile("nlpcc", f"evasampledata4-{task}.txt", _NLPCC_URL, "utf-8", sha256)


def _define_nlpcc_gold_file(task: str, sha256: str) -> BenchmarkFile:
    return BenchmarkFile("nlpcc", f"NLPCC_2016_Stance_Detection_Task_{task}.txt", _NLPCC_GOLD_URL, "gb18030", sha256)


def _define_csv_file(benchmark_name: str, split: str, sha256: str) -> BenchmarkFile:
    return BenchmarkFile(benchmark_name, f"raw_{split}.csv", _CSV_URL_BY_BENCHMARK[benchmark_name], "utf-8", sha256)


def _define_mtcsd_files(name: str) -> tuple[BenchmarkFile, ...]:
    files = []
    for target, (directory_name, checksums) in _MTCSD_SOURCES.items():
        local_directory = f"mtcsd/{directory_name}"
        url = f"{_MTCSD_URL}{directory_name}/"
        text_file = BenchmarkFile(local_directory, "text.csv", url, "utf-8", checksums["text.csv"])
        files.append(ConversationFile(local_directory, name, url, "utf-8", checksums[name], target, text_file))
    return tuple(files)


_NLPCC_TARGET_ALIASES = {"IphoneSE": "iPhone SE", "俄罗斯在叙利亚的反恐行动": "俄罗斯叙利亚反恐行动"}
_SEMEVAL_TRAIN_FILES = (
    _define_semeval_file("trainingdata", "0d0d15631457b21be65a0bc6902f633a962ba8c1ad030ab9b634bcb4fad3ef16"),
    _define_semeval_file("trialdata", "1073bd6de5edfa0072a5e595ae5f58582fd461a5a7afcc620a6f9244f25074c1"),
)
_NLPCC_TRAIN_FILES = (
    _define_nlpcc_sample_file("TaskAA", "b47070fc0f3f0cc38771c206bfe63e502f74390ec7ba26c5c394a7dea8e7176b"),
)

BENCHMARKS = {
    "semeval": Benchmark(
        _SEMEVAL_TRAIN_FILES,
        (_define_semeval_file("testdata-taskA", "4c3dd19b0a4916afabd74061f96eacc6e4da9735e42ee6511959b10d82179121"),),
    ),
    "semeval_b": Benchmark(
        _SEMEVAL_TRAIN_FILES,
        (_define_semeval_file("testdata-taskB", "3a90c579d053288f1fcf6ae4fcfd28e6cd6ee2fd00bd19cffb55119478679e2e"),),
    ),
    "nlpcc": Benchmark(
        _NLPCC_TRAIN_FILES,
        (_define_nlpcc_gold_file("A_gold", "8ce2394c22f00def084d9746fca80558ef17bcb6b31ae220da41b44568e38631"),),
        (
            _define_nlpcc_sample_file("TaskAR", "f8e5b88040bfd6b3e160588263cf8bd56679257a3fd6de7070554f7e25afcc0b"),
            _define_nlpcc_gold_file("A_Unknown", "d2f09662c0e68dfb416562778608fb4052910d35a5b4e534fbd6b454647fc674"),
        ),
        target_aliases=_NLPCC_TARGET_ALIASES,
    ),
    "nlpcc_b": Benchmark(
        _NLPCC_TRAIN_FILES,
        (_define_nlpcc_gold_file("B_gold", "7803ba5b8abed75b4cd60f7d9495fd8517537c4c6fd51e6e2321b640e6b850fd"),),
        (_define_nlpcc_gold_file("B_Unknown", "6dd346414eff0fc8afbbb6b54e8c3ffe1277a97c56f16a04aaee29fbe3cedb7c"),),
        target_aliases=_NLPCC_TARGET_ALIASES,
    ),
    "pstance": Benchmark(
        (
            _define_csv_file(
                "pstance", "train_trump", "e50fe5f9be3f196f158d135e7cd9166eec2e08047100b8f873175af6a4a9372d"
            ),
            _define_csv_file(
                "pstance", "train_biden", "5fb6784caa7319751c22bb057b318901513ecb50ff221877a23868e967e6488c"
            ),
            _define_csv_file(
                "pstance", "train_bernie", "04bf99d25de6301b8e5e69ecc1b6fdd7036b09c6a603176e330005ff16c1853f"
            ),
        ),
        (
            _define_csv_file(
                "pstance", "test_trump", "885b1401657b3bbf3ff2f31c67306a487741a912fae117ccb536d311995baad6"
            ),
            _define_csv_file(
                "pstance", "test_biden", "5c309abb246d416c65b12be84aba285b9a615339d6a8bd8b6013213bf953ede6"
            ),
            _define_csv_file(
                "pstance", "test_bernie", "7738589c155e0d465ccb64a869c3488d261b7e445df92083d86bdf78e6508e25"
            ),
        ),
        dev=(
            _define_csv_file(
                "pstance", "val_trump", "7bbd23bb98eca6259d099f86082ef0f2cfea02f71c816585fa6026515294accf"
            ),
            _define_csv_file(
                "pstance", "val_biden", "9b7a16f92062ab9960cda3800ab2aa3a56237f8bebb6e3d91bfa8e8d6d4ac4e8"
            ),
            _define_csv_file(
                "pstance", "val_bernie", "de01ddab716edd5ac468839dcb3697428c4147ec0cffeba4f0b9ba060d99a299"
            ),
        ),
    ),
    "covid19": Benchmark(
        (
            _define_csv_file(
                "covid19", "train_all_onecol", "5c19f3b93c494186953b116e70b363d49d20e234d38e51332516eb3383a73b3e"
            ),
        ),
        (
            _define_csv_file(
                "covid19", "test_all_onecol", "dbc755edce8790caa6a3c3ab269eadd5bbc4ec50b256641116c8c062f19d0776"
            ),
        ),
        dev=(
            _define_csv_file(
                "covid19", "val_all_onecol", "8e0d18826cf3009b35735a1210299ef1c6c7a90d440bd0c6bf9f4d1235404876"
            ),
        ),
    ),
    "vast": Benchmark(
        (
            BenchmarkFile(
                "vast",
                "raw_train_all_onecol.csv",
                _ZERO_STANCE_URL + "vast/",
                "utf-8",
                "6de5718afd1207db0e8bf842eae5c9cd9366090a6dbccff358bad69360db2f3e",
            ),
        ),
        (
            _define_csv_file(
                "vast", "test_all_onecol", "a6fc2597a371469cb2bc028bcb9c5e02491061398ddf7e3cc77d1fc6b060d4c1"
            ),
        ),
        dev=(
            _define_csv_file(
                "vast", "val_all_onecol", "d9edc3992f6519771bc641a4f7f631960698e6ac67463f0b86aba42095029255"
            ),
        ),
        test_subsets={"unseen targets": ("seen?", "0")},
    ),
    "cstance": Benchmark(
        (
            _define_csv_file(
                "cstance", "train_all_onecol", "bd55d7f24a6b3f6b2d7231acb4882e29153043ce225678eb893dd038cce5f6ba"
            ),
        ),
        (
            _define_csv_file(
                "cstance", "test_all_onecol", "4e1282f39e0828f65d81c9db1327222d1966e97b141a611845c4b2e18934b129"
            ),
        ),
        dev=(
            _define_csv_file(
                "cstance", "val_all_onecol", "12ac654f962e28b2325874f3cf0d1b13984d8583fb68022642eb34c1ee876cfc"
            ),
        ),
    ),
    "mtcsd": Benchmark(
        _define_mtcsd_files("train.json"), _define_mtcsd_files("test.json"), dev=_define_mtcsd_files("valid.json")
    ),
}


def download_benchmark(benchmark: Benchmark) -> None:
    """Download the files of `benchmark` that are missing from the data directory, and verify every checksum."""
    for file in benchmark.files:
        if file.path.exists() and compute_checksum(file.path) != file.sha256:
            raise StanceError(
                f"{file.path} has the wrong checksum. Delete it, and it will be downloaded from {file.url}"
            )
    for file in _find_missing_files(benchmark):
        import pooch

        try:
            with suppress_logs(pooch.get_logger()):
                pooch.retrieve(file.url, f"sha256:{file.sha256}", file.name, file.path.parent, progressbar=True)
        except (OSError, ValueError) as error:
            directory = Path(commonpath([other_file.path.parent for other_file in benchmark.files]))
            file_list = "".join(
                f"\n  {missing_file.path.relative_to(directory)}: {missing_file.url}"
                for missing_file in _find_missing_files(benchmark)
            )
            raise StanceError(
                f"The download failed ({get_first_line(error)[:150]}).\nPut these files in {directory}:{file_list}"
            ) from error


def _find_missing_files(benchmark: Benchmark) -> list[BenchmarkFile]:
    return [file for file in benchmark.files if not file.path.exists()]
