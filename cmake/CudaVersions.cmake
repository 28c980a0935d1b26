# What each version of the CUDA toolkit can do.

# pip hides the output of a build that succeeds, so this also writes to the terminal, if there is one.
function(mxop_warn text)
  message(WARNING "${text}")
  if(SKBUILD)
    execute_process(COMMAND sh -c [[printf '\nWARNING: %s\n' "$0" >/dev/tty]] "${text}" ERROR_QUIET)
  endif()
endfunction()

function(mxop_check_toolkit version)
  if(version VERSION_LESS 11.0)
    message(FATAL_ERROR
      "The CUDA kernels need nvcc 11.0 or later, for C++17 and cuBLAS's compute types, got "
      "${version}. Set CUDACXX to such an nvcc. It need not be of MXNet's version.")
  elseif(version VERSION_GREATER_EQUAL 13 AND NOT MXOP_STANDALONE)
    string(CONCAT text
      "mxop_ext is built with nvcc ${version}. It will not run on a V100 or an older GPU, and needs "
      "driver 580 or later, which is newer than MXNet's CUDA 11 needs. For those GPUs or an older "
      "driver, set CUDACXX to an nvcc 11.")
    mxop_warn("${text}")
  endif()
endfunction()

# The GPUs that MXNet's wheels run on and the H100 of NVIDIA's containers, as far as this nvcc knows
# them, and PTX for later ones.
function(mxop_default_architectures version result)
  if(version VERSION_LESS 11.1)
    set(${result} 50-real 60-real 70-real 75-real 80 PARENT_SCOPE)
  elseif(version VERSION_LESS 11.8)
    set(${result} 50-real 60-real 70-real 75-real 80-real 86 PARENT_SCOPE)
  elseif(version VERSION_LESS 13)
    set(${result} 50-real 60-real 70-real 75-real 80-real 86-real 90 PARENT_SCOPE)
  else()
    set(${result} 75-real 80-real 86-real 90 PARENT_SCOPE)
  endif()
endfunction()
