"""What goes over the wire to a store that is not Amazon's, and how much of a journal each commit sends."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from raynpu import InputError
from raynpu.run.remote_journal import JournalUploader, read_journal, stored_size
from raynpu.storage import Location

CHECKSUMS = "AWS_REQUEST_CHECKSUM_CALCULATION"


@pytest.mark.parametrize("chosen", [None, "when_supported"])
def test_another_store_gets_no_trailing_checksum_unless_the_user_asks(monkeypatch, chosen):
    headers = []

    class Store(BaseHTTPRequestHandler):
        def do_PUT(self):
            headers.append(str(self.headers).lower())
            self.send_error(403)

        def do_POST(self):
            body = b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv(CHECKSUMS, chosen) if chosen else monkeypatch.delenv(CHECKSUMS, raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        query = f"endpoint_override=127.0.0.1:{server.server_port}&scheme=http&region=r"
        with pytest.raises(OSError):
            Location.parse(f"s3://key:secret@bucket/file?{query}").write([b"text"])
        server.shutdown()
    assert ("x-amz-trailer" in headers[0] or "x-amz-checksum" in headers[0]) == bool(chosen)
    assert os.environ.get(CHECKSUMS) == chosen


def test_an_address_can_ask_for_virtual_hosts(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    start = "s3://key:secret@bucket/runs?endpoint_override=127.0.0.1:9&region=r"
    for option, is_virtual in (("", False), ("&force_virtual_addressing=true", True)):
        again = Location.parse((Location.parse(start + option) / "run").address)
        (settings,) = again.filesystem.__reduce__()[1]
        assert (settings["force_virtual_addressing"], settings["secret_key"]) == (is_virtual, "secret")
    with pytest.raises(InputError, match="must be true or false"):
        Location.parse(start + "&force_virtual_addressing=maybe")


def test_a_journals_uploads_follow_what_is_new_and_it_reads_whole_at_any_time(tmp_path, monkeypatch):
    file = tmp_path / "metrics.jsonl"
    run = Location.parse(tmp_path / "stored")
    sent = []
    write = Location.write
    monkeypatch.setattr(Location, "write", lambda self, parts: (sent.append(len(parts[0])), write(self, parts)))
    file.write_bytes(b"first\n" * 200_000)
    uploader = JournalUploader(file)
    for commit in range(60):
        with file.open("ab") as journal:
            journal.write(b"%d\n" % commit * 20_000)
        uploader.upload(run, whole=False)
        assert read_journal(run, file.name) == file.read_bytes() and stored_size(run, file.name) == file.stat().st_size
    assert sum(sent) < 3 * file.stat().st_size
    uploader.upload(run, whole=True)
    assert [path.read_bytes() for path in (tmp_path / "stored").rglob("*") if path.is_file()] == [file.read_bytes()]
