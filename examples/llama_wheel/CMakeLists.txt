# Builds only the libraries that gguf2ir loads. LLAMA_SOURCE is llama.cpp's folder.
cmake_minimum_required(VERSION 3.28)
project(gguf2ir_llama C CXX)

set(BUILD_SHARED_LIBS ON CACHE BOOL "")
set(LLAMA_BUILD_MTMD ON CACHE BOOL "")
set(LLAMA_ALL_WARNINGS OFF CACHE BOOL "")
set(GGML_METAL OFF CACHE BOOL "")
set(GGML_BLAS OFF CACHE BOOL "")
set(GGML_CCACHE OFF CACHE BOOL "")
# A wheel cannot hold links, so each library has one name, and finds the others beside it.
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
add_compile_options(-w)

add_subdirectory("${LLAMA_SOURCE}" llama)

# ggml does all the arithmetic, and is fully optimised. llama and mtmd mostly describe graphs, and take far longer to
# compile. LEVEL_PREFIX gets a level past zig, which turns every other into -O2.
foreach(target ggml-base ggml-cpu)
    target_compile_options(${target} PRIVATE "SHELL:${LEVEL_PREFIX} -O3")
endforeach()
foreach(target llama mtmd ggml)
    target_compile_options(${target} PRIVATE "SHELL:${LEVEL_PREFIX} -O1")
endforeach()
# GCC before 12.4 drops the set-up of ggml's AMX kernels, which then crash on a Xeon. Only `bench` would reach them.
target_compile_options(ggml-cpu PRIVATE -U__AMX_INT8__)
# This file is only tables.
set_source_files_properties("${LLAMA_SOURCE}/src/unicode-data.cpp" TARGET_DIRECTORY llama
    PROPERTIES COMPILE_FLAGS "${LEVEL_PREFIX} -O0")

# Compiles the files that match as one, so that the headers and templates that they share are compiled once.
function(join target group)
    get_target_property(folder ${target} SOURCE_DIR)
    list(TRANSFORM ARGN PREPEND "${folder}/")
    file(GLOB files ${ARGN})
    set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
    set_source_files_properties(${files} TARGET_DIRECTORY ${target}
        PROPERTIES SKIP_UNITY_BUILD_INCLUSION OFF UNITY_GROUP ${group})
endfunction()

# Some files have private names in common, and must stay in different groups.
join(llama context llama.cpp llama-adapter.cpp llama-batch.cpp llama-context.cpp llama-graph.cpp llama-moe-cache.cpp)
join(llama memory llama-kv-cache*.cpp llama-memory*.cpp llama-io.cpp)
join(llama model llama-model*.cpp llama-?params.cpp llama-arch.cpp llama-impl.cpp llama-mmap.cpp llama-quant.cpp)
join(llama text llama-chat.cpp llama-grammar.cpp llama-sampler.cpp llama-vocab.cpp unicode.cpp)
join(llama models_a_to_f models/[a-f]*.cpp)
join(llama models_g_to_l models/[g-l]*.cpp)
join(llama models_m_to_z models/[m-z]*.cpp)
join(mtmd core mtmd.cpp mtmd-audio.cpp mtmd-graph.cpp mtmd-image.cpp mtmd-model.cpp mtmd-subcontext.cpp)
join(mtmd models models/*.cpp)
