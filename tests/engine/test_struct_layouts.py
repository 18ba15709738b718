"""The engine declares the structs whose headers no plugin ships. Other packages have them."""

import subprocess
import sys
import zipfile
from pathlib import Path

import jaxlib
import pytest

SOURCES = Path(__file__).parents[2] / "src"

# Each line has our struct and XLA's, then members. One that XLA names otherwise is `ours=theirs`.
FFI = """
Version Api_Version extension=extension_start major=major_version minor=minor_version
ErrorArgs Error_Create_Args message code=errc
DestroyErrorArgs Error_Destroy_Args error
ScheduleArgs ThreadPool_Schedule_Args context=ctx task data
ThreadCountArgs ThreadPool_NumThreads_Args context=ctx count=num_threads
FutureArgs Future_Create_Args future
FutureArgs Future_SetAvailable_Args future
FailFutureArgs Future_SetError_Args future error
Api Api version=api_version create_error=XLA_FFI_Error_Create destroy_error=XLA_FFI_Error_Destroy
Api Api schedule=XLA_FFI_ThreadPool_Schedule thread_count=XLA_FFI_ThreadPool_NumThreads
Api Api create_future=XLA_FFI_Future_Create fulfil_future=XLA_FFI_Future_SetAvailable
Api Api fail_future=XLA_FFI_Future_SetError
Buffer Buffer dtype data rank dims
Buffers Args size kinds=types items=args
Buffers Rets size kinds=types items=rets
Attributes Attrs size
CallFrame CallFrame api context=ctx stage arguments=args results=rets attributes=attrs future
MetadataExtension Metadata_Extension type=extension_base.type next=extension_base.next metadata
MetadataExtension::Metadata Metadata version=api_version traits
"""
FFI_EXTENSION = """
RegisterArgs Register_Handler_Args name=target_name name_size=target_name_size handler traits
RegisterArgs Register_Handler_Args platform=platform_name platform_size=platform_name_size
Extension Extension base register_handler
"""
PROFILER = """
ErrorArgs Error_Destroy_Args error
ErrorArgs Error_Message_Args error message message_size
CreateArgs Create_Args options options_size session=profiler
SessionArgs Destroy_Args session=profiler
SessionArgs Start_Args session=profiler
SessionArgs Stop_Args session=profiler
CollectArgs CollectData_Args session=profiler buffer buffer_size=buffer_size_in_bytes
Api Api error_destroy error_message create destroy start stop collect=collect_data
"""


def assertions(table, namespace, prefix):
    for line in table.strip().splitlines():
        ours, theirs, *members = line.split()
        a, b = f"podling::{namespace}::{ours}", prefix + theirs
        for x, y in ((it.split("=")[0], it.split("=")[-1]) for it in members):
            yield f"static_assert(offsetof({a}, {x}) == offsetof({b}, {y}));"
            yield f"static_assert(sizeof({a}::{x}) == sizeof((({b}*)0)->{y}));"


def errors(headers, lines, *folders):
    source = "\n".join([*(f'#include "{it}"' for it in headers), *lines])
    command = ["c++", "-std=c++20", "-w", "-fsyntax-only", *(f"-I{it}" for it in folders)]
    command += [f"-I{SOURCES}", "-xc++", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


def test_the_ffi_structs_are_those_of_jaxlib():
    packages = Path(jaxlib.__file__).parents[1]
    folders = packages / "jaxlib/include", packages / "xla_plugins/xla_cpu_pjrt/include"
    headers = "xla/ffi/api/c_api.h", "backends/cpu/ffi_api.h"
    assert errors(headers, assertions(FFI, "cpu::ffi", "XLA_FFI_"), *folders) == ""
    misplaced = assertions("Buffer Buffer rank=dims", "cpu::ffi", "XLA_FFI_")
    assert "static assertion failed" in errors(headers, misplaced, *folders)


@pytest.mark.long
def test_the_structs_of_pjrts_extensions_are_those_of_tensorflow(tmp_path):
    download = ["pip", "download", "--quiet", "--no-deps", "--dest", tmp_path, "tensorflow-cpu"]
    subprocess.run([sys.executable, "-m", *download], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = [it for it in wheel.namelist() if it.startswith("tensorflow/include/xla/")]
        wheel.extractall(tmp_path, [it for it in names if "c_api" in it])
    include = tmp_path / "tensorflow/include"
    headers = [f"xla/pjrt/c/pjrt_c_api_{it}_extension.h" for it in ("ffi", "profiler")]
    headers += ["backends/cpu/ffi_api.h", "runtime/pjrt/profiler_api.h"]
    lines = [
        *assertions(FFI_EXTENSION, "cpu::ffi", "PJRT_FFI_"),
        *assertions(PROFILER, "runtime::profiler", "PLUGIN_Profiler_"),
        *assertions("Extension Extension api=profiler_api", "runtime::profiler", "PJRT_Profiler_"),
    ]
    assert errors(headers, lines, include, include / "xla/pjrt/c") == ""
