# Builds the op table with the portable kernels for the host, as build/emulator/WIDTH/library.so.
# Run from the repository's root. The headers under host/ hide the vendors' own.
OUT := build/emulator
HERE := tests/emulator
FLAGS := -std=c++17 -pipe -fPIC -fvisibility=hidden -fno-strict-aliasing -fno-gnu-unique -U_FORTIFY_SOURCE \
         -DTWINATTN_WITH_GPU -I$(HERE)/host -I. -MMD -MP

# Left out: what calls a vendor's runtime or instructions itself.
KERNELS := $(shell find kernels -name '*.cu' -not -path '*/hopper/*' -not -path '*/custom/*' -not -name runtime.cu)
OPS := $(shell find kernels -name '*.cc' -not -path '*cpu*')
OBJECTS := $(patsubst %,$(OUT)/$(WIDTH)/%.o,$(KERNELS) $(wildcard $(HERE)/*.cc)) $(OPS:%=$(OUT)/ops/%.o)

$(OUT)/$(WIDTH)/library.so: $(OBJECTS)
	$(CXX) -shared -Wl,-Bsymbolic -o $@.new $^ && mv $@.new $@

$(OUT)/$(WIDTH)/%.cu.o: %.cu $(HERE)/Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -DEMULATOR_WIDTH=$(WIDTH) -Og -x c++ -c $< -o $@

$(OUT)/$(WIDTH)/%.cc.o: %.cc $(HERE)/Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -DEMULATOR_WIDTH=$(WIDTH) -O3 -c $< -o $@

# The CPU backend is never called, and weak references to it let the library load without it.
$(OUT)/ops/%.cc.o: %.cc $(HERE)/Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -c $< -o $@ && objcopy --weaken $@

-include $(OBJECTS:.o=.d)
