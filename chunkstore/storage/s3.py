"""Datasets and files in an S3 bucket."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from chunkstore.errors import StorageError
from chunkstore.storage import cloud
from chunkstore.storage.base import ObjectInfo, Sink
from chunkstore.storage.s3_bucket import Requests, split_url

_FIXED_PART = 50 << 20
"""The size of s3fs's own parts, so that `fixed_upload_size` allows the same files here."""
_SMALLEST_PART = 5 << 20
_EQUAL_PARTS = 9000
_PARTS_TO_DOUBLE = 125
_LARGEST_PART = 5 << 30


class S3Bucket(Requests):
    """The operations on objects, as S3's requests."""

    condition = "If-None-Match"

    @classmethod
    def split(cls, url: str) -> tuple[str, str]:
        return split_url(url)

    async def put_once(self, key: str, data: bytes, if_absent: bool = False) -> None:
        condition = {"IfNoneMatch": "*"} if if_absent else {}
        await self.call_once("put_object", Key=key, Body=data, **condition)

    async def delete_once(self, key: str) -> None:
        await self.call_once("delete_object", Key=key)

    async def page_once(self, prefix: str, by_folder: bool, size: int, token: str | None) -> cloud.Page:
        arguments = {"Prefix": prefix, "MaxKeys": size}
        if by_folder:
            arguments["Delimiter"] = "/"
        if token:
            arguments["ContinuationToken"] = token
        page = await self.call_once("list_objects_v2", **arguments)
        token = page.get("NextContinuationToken") if page.get("IsTruncated") else None
        if page.get("IsTruncated") and not token:
            raise StorageError(
                f"{self._server()} cut a listing of {self.url}/{prefix} short, with no way to go "
                "on. Use a server that has ListObjectsV2."
            )
        objects = [
            ObjectInfo(entry["Key"], entry["Size"], entry["LastModified"].timestamp())
            for entry in page.get("Contents", ())
        ]
        folders = [entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
        return cloud.Page(objects, folders, token)

    def upload(self, key: str) -> Sink:
        return _Multipart(self, key)


class S3Storage(cloud.CloudStorage):
    bucket_type = S3Bucket


class S3Files(cloud.CloudFiles):
    bucket_type = S3Bucket


def part_size(parts_sent: int, options: dict[str, Any]) -> int:
    """R2 wants all parts of one size, but there may be only 10,000. So they grow, but only near that."""
    chosen = options.get("default_block_size")
    if options.get("fixed_upload_size"):
        return max(chosen or _FIXED_PART, _SMALLEST_PART)
    size = max(chosen or 0, cloud.PART)
    if parts_sent < _EQUAL_PARTS:
        return size
    doublings = 1 + (parts_sent - _EQUAL_PARTS) // _PARTS_TO_DOUBLE
    return min(size << doublings, _LARGEST_PART)


class _Multipart(cloud.Upload):
    """A multipart upload."""

    bucket: S3Bucket

    def __init__(self, bucket: S3Bucket, key: str) -> None:
        super().__init__(bucket, key)
        self._upload: dict[str, str] = {}
        self._receipt_fields = ["ETag"]

    def part_size(self, parts_sent: int) -> int:
        return part_size(parts_sent, self.bucket.options)

    def begin(self) -> None:
        answer = self.bucket.call("create_multipart_upload", Key=self.key)
        self._upload = {"Key": self.key, "UploadId": answer["UploadId"]}
        if "ChecksumAlgorithm" in answer:
            self._receipt_fields.append("Checksum" + answer["ChecksumAlgorithm"])

    async def send_once(self, number: int, offset: int, data: bytes, is_last: bool) -> dict[str, Any]:
        try:
            answer = await self.bucket.call_once("upload_part", PartNumber=number, Body=data, **self._upload)
        except FileNotFoundError:
            raise self.aborted() from None
        receipt = {field: answer[field] for field in self._receipt_fields if field in answer}
        return receipt | {"PartNumber": number}

    def complete(self) -> None:
        tries = 0

        async def attempt() -> None:
            nonlocal tries
            tries += 1
            await self.bucket.call_once(
                "complete_multipart_upload", MultipartUpload={"Parts": self.receipts}, **self._upload
            )

        try:
            self.bucket.run(attempt)
        except FileNotFoundError:
            # After a lost reply, the upload is gone because it has become the object.
            # With no reply lost, an object of the same size is an older one.
            with suppress(FileNotFoundError):
                if tries > 1 and self.bucket.stat(self.key).size == self.size:
                    return
            raise self.aborted() from None

    def abort(self) -> None:
        if self._upload:
            with suppress(StorageError, OSError):
                self.bucket.call("abort_multipart_upload", **self._upload)
