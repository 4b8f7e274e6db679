cmake_minimum_required(VERSION 3.21)
project(tilewright LANGUAGES CXX)

find_package(Python COMPONENTS Interpreter REQUIRED)
find_package(Threads REQUIRED)

# Importing tvm_ffi takes seconds beside PyTorch, and only its folder is needed.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
  OUTPUT_VARIABLE TVM_FFI OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_library(TVM_FFI_LIBRARY tvm_ffi PATHS "${TVM_FFI}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)

file(GLOB SOURCES CONFIGURE_DEPENDS csrc/*.cc csrc/simulator/*.cc)
add_library(tilewright_launcher MODULE ${SOURCES})
target_compile_features(tilewright_launcher PRIVATE cxx_std_20)
target_compile_options(tilewright_launcher PRIVATE -Wall -Wextra -fvisibility=hidden)
target_include_directories(tilewright_launcher PRIVATE src/tilewright/targets/include)
target_include_directories(tilewright_launcher SYSTEM PRIVATE "${TVM_FFI}/include" "${TVM_FFI}/3rdparty/dlpack/include")
target_link_libraries(tilewright_launcher PRIVATE "${TVM_FFI_LIBRARY}" Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS tilewright_launcher LIBRARY DESTINATION tilewright/runtime)
