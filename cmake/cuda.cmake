# The CUDA modules, if there is a toolkit. Nothing else links CUDA, so one build runs with or
# without a GPU.
if(NOT KVFERRY_CUDA)
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(nvcc nvcc HINTS $ENV{CUDA_HOME}/bin PATHS /usr/local/cuda/bin NO_CACHE)
  if(nvcc)
    set(CMAKE_CUDA_COMPILER ${nvcc})
  elseif(KVFERRY_CUDA STREQUAL AUTO)
    message(STATUS "No CUDA toolkit was found: building for the CPU only")
    return()
  endif()
endif()

# Ampere and Hopper natively. The driver compiles the rest from PTX.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90)
endif()
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
set(CMAKE_CUDA_STANDARD 17)

function(add_cuda_module name source)
  add_library(kvferry_${name} MODULE ${source})
  set_target_properties(kvferry_${name} PROPERTIES CUDA_RUNTIME_LIBRARY Static
                                                   CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(kvferry_${name} PRIVATE -Xcompiler=-Wall,-Wextra
                         $<$<BOOL:${KVFERRY_WERROR}>:-Werror=all-warnings>)
  target_link_libraries(kvferry_${name} PRIVATE ${ARGN})
  # The toolkit's stub of the driver must never be found at run time.
  set_target_properties(kvferry_${name} PROPERTIES SKIP_BUILD_RPATH ON)
  target_link_options(kvferry_${name} PRIVATE LINKER:--exclude-libs,ALL)
  set(cuda_modules ${cuda_modules} kvferry_${name} PARENT_SCOPE)
endfunction()

add_cuda_module(cuda kernels/kv/cuda_module.cu CUDA::cuda_driver)
if(TARGET CUDA::cublas)
  add_cuda_module(bench_cuda tools/bench/gpu_tools.cu CUDA::cuda_driver CUDA::cublas)
  # Not linked to the driver, so that it loads without one and can say that there is none.
  add_cuda_module(model_cuda kernels/model/cuda/module.cu CUDA::cublasLt Threads::Threads)
  # cuBLAS may lie off the loader's path.
  foreach(name bench_cuda model_cuda)
    target_link_options(kvferry_${name} PRIVATE LINKER:-rpath,${CUDAToolkit_LIBRARY_DIR})
  endforeach()
endif()

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} $ENV{NCCL_HOME}/include)
find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR} $ENV{NCCL_HOME}/lib)
if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
  add_cuda_module(nccl transport/collectives/nccl.cu ${NCCL_LIBRARY} Threads::Threads)
  target_include_directories(kvferry_nccl PRIVATE ${NCCL_INCLUDE_DIR})
  cmake_path(GET NCCL_LIBRARY PARENT_PATH nccl_folder)
  target_link_options(kvferry_nccl PRIVATE LINKER:-rpath,${nccl_folder})
else()
  message(STATUS "NCCL was not found: on GPUs the engine will take only --tp 1")
endif()
