# `make sanitize` runs tests/driver.cpp, which covers every vector path of this processor, under
# AddressSanitizer with UBSan and under ThreadSanitizer. The extension itself is built by setup.py.
SOURCES := $(filter-out bindings.cpp,$(wildcard *.cpp)) tests/driver.cpp
FLAGS := -std=c++17 -O1 -g1 -Wall -Wextra -fopenmp-simd -pthread -fno-sanitize-recover=all

build/address: SANITIZERS := address,undefined,float-cast-overflow -D_GLIBCXX_ASSERTIONS
build/thread: SANITIZERS := thread

.PHONY: sanitize clean
sanitize: build/address build/thread
	build/address
	TSAN_OPTIONS=halt_on_error=1 build/thread

build/address build/thread: $(SOURCES) $(wildcard *.hpp) Makefile
	mkdir -p build
	$(CXX) $(FLAGS) -fsanitize=$(SANITIZERS) $(SOURCES) -o $@

clean:
	rm -rf build
