"""fastai's own downloading, resizing and tokenising are safe when all ranks call them, or only some."""

import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from fastai.text.all import *
from fastai.vision.all import *

from tests.harness import assert_close, oracle, ranks


@pytest.fixture
def site(tmp_path):
    """The address of a server with five images and an archive of them, and the list of what it was asked for."""
    root = tmp_path / "site"
    (root / "pets").mkdir(parents=True)
    for index in range(5):
        Image.fromarray(np.full((40, 40, 3), index, np.uint8)).save(root / "pets" / f"{index}.png")
    with tarfile.open(root / "pets.tgz", "w:gz") as archive:
        archive.add(root / "pets", "pets")
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def urls(address):
    return [f"{address}/pets/{index}.png" for index in range(5)]


def stamps(folder):
    return sorted((file.name, file.stat().st_mtime_ns) for file in Path(folder).iterdir())


@pytest.mark.parametrize("count, machines", [(2, 1), (3, 2)])
def test_each_file_is_fetched_and_written_once_however_late_a_rank_comes(site, count, machines):
    address, requests = site

    def scenario(w):
        from fastai.vision.all import download_images, resize_images, untar_data

        os.environ["FASTAI_HOME"] = os.path.abspath("home")
        time.sleep(0.3 * (w.rank == 0))
        pets = untar_data(f"{address}/pets.tgz", force_download=True)
        download_images("fetched", urls=urls(address))
        resize_images(pets, max_size=20, dest="small", max_workers=0)
        seen = stamps(pets), stamps("fetched"), stamps("small")
        w.fd.process_state().barrier()
        assert seen == (stamps(pets), stamps("fetched"), stamps("small"))
        return [len(files) for files in seen], PILImage.create("small/4.png").size

    assert ranks(scenario, count, machines=machines) == [[[5, 5, 5], [20, 20]]] * count
    assert sorted(requests) == ["/pets.tgz", *(f"/pets/{index}.png" for index in range(5))]


def test_calls_by_one_rank_or_with_other_arguments_or_again_are_all_made(site):
    address, _ = site

    def scenario(w):
        from fastai.vision.all import download_images

        if w.rank == 1:
            download_images("one", urls=urls(address))
        download_images("split", urls=np.array(w.fd.split_between_processes(urls(address))))
        with w.fd.main_process_first():
            download_images("first", urls=urls(address))
        with w.fd.run_alone():
            download_images("alone", urls=urls(address))
        for _ in range(2):
            download_images("twice", urls=urls(address))
        w.fd.process_state().barrier()
        return [len(os.listdir(name)) for name in ("one", "split", "first", "alone", "twice")]

    assert ranks(scenario) == [[5, 5, 5, 5, 10]] * 2


def test_calls_from_a_pool_of_threads_are_made_once_too(site):
    address, requests = site

    def scenario(w):
        from fastdownload import download_url

        fetch = partial(download_url, dest=".", show_progress=False)
        return [PILImage.create(file).size for file in parallel(fetch, urls(address), n_workers=5, threadpool=True)]

    assert ranks(scenario) == [[[40, 40]] * 5] * 2 and len(requests) == 5


def test_a_machine_that_does_not_see_the_files_writes_them_once_too():
    def scenario(w):
        from fastai_dist.coordination.shared_writes import write_once

        disk = Path(f"disk{w.fd.process_state().node_rank}")
        disk.mkdir(exist_ok=True)
        os.chdir(disk)
        output = Path("/proc/self/cwd/file")  # one path, which is another file on each machine

        def write():
            with output.open("a") as file:
                file.write("x")

        write_once("writing", "key", write, lambda _: [output])
        return output.read_text()

    assert ranks(scenario, 3, machines=2) == ["x"] * 3


def test_a_failure_reaches_the_ranks_that_wait(site):
    address, requests = site

    def scenario(w):
        from fastdownload import download_url

        with pytest.raises(OSError, match="404"):
            download_url(f"{address}/absent.png", "absent.png", show_progress=False)

    ranks(scenario)
    assert requests == ["/absent.png"]


def test_every_rank_has_the_whole_texts_and_the_trained_tokenizer(tmp_path):
    words = random.Random(0)
    texts = [" ".join(f"w{words.randrange(500)}" for _ in range(50)) for _ in range(30)]
    for index, content in enumerate(texts):
        for folder in ("ranks", "oracle"):
            (tmp_path / folder / "texts" / f"{index}.txt").mk_write(content)

    def scenario(w):
        path = Path("texts")
        folder_tok, frame_tok, own_tok = (SubwordTokenizer(vocab_sz=size) for size in (60, 50, 40 + w.rank))
        from_folder = Tokenizer.from_folder(path, folder_tok, n_workers=0)
        frame, _ = tokenize_df(pd.DataFrame({"text": texts}), "text", n_workers=0, tok=frame_tok)
        own_tok.setup(texts)
        assert own_tok.tok.vocab_size() == 40 + w.rank
        assert sorted(os.listdir("tmp"))[-2:] == ["spm.model", "spm.vocab"]
        return from_folder(path / "29.txt"), from_folder("w1 w20"), list(frame.text)

    assert_close(ranks(scenario, 3, folder=tmp_path / "ranks"), [oracle(scenario, folder=tmp_path / "oracle")] * 3)


def test_tokenising_with_workers_works_with_any_fastcore():
    def scenario(w):
        return tokenize_texts(["a b", "c"], n_workers=2, tok=BaseTokenizer(), rules=[noop])

    assert ranks(scenario, 1) == [[["a", "b"], ["c"]]]
