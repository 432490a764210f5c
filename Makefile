# Builds and installs the command, the UCP library and the libfabric provider. docs/install.md describes it.
#
#   make install PREFIX=DIR [DESTDIR=STAGE] [FEATURES="verbs mlx5 udapl"]

PREFIX ?= /usr/local
CARGO ?= cargo
CARGO_TARGET_DIR ?= target

has_header = $(shell $(CC) $(CPPFLAGS) -E -include $(1) -x c /dev/null >/dev/null 2>&1 && echo yes)
ifeq ($(origin FEATURES),undefined)
FEATURES := $(if $(and $(call has_header,infiniband/verbs.h),$(call has_header,rdma/rdma_cma.h)),verbs \
	$(if $(call has_header,infiniband/mlx5dv.h),mlx5)) $(if $(call has_header,dat2/udat.h),udapl)
endif

empty :=
comma := ,
features := $(sort $(subst $(comma), ,$(FEATURES)))
left_out := $(filter-out $(features),verbs mlx5 udapl)
built := $(CARGO_TARGET_DIR)/release
# It is newer than every source once they are built, so that `sudo make install` after `make` needs no cargo.
stamp := $(built)/built$(subst $(empty) ,,$(addprefix -,$(features)))
sources := Cargo.lock $(shell find . -name target -prune -o \( -name '*.rs' -o -name Cargo.toml \) -print)
version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

# The shell gets the paths through its environment, where no character of theirs is special.
export prefix := $(if $(filter /%,$(firstword $(PREFIX))),,$(CURDIR)/)$(PREFIX)
ifneq ($(filter ~/%,$(firstword $(PREFIX))),)
export prefix := $(HOME)$(patsubst ~%,%,$(PREFIX))
endif
export to := $(DESTDIR)$(prefix)

.PHONY: all install
all: $(stamp)
	@"$(built)/weftline" --version
	@$(if $(left_out),echo "left out: $(left_out); docs/install.md names the headers that each needs")

$(stamp): $(sources)
	rm -f "$(built)"/built*
	$(CARGO) build --locked --release --target-dir "$(CARGO_TARGET_DIR)" \
		-p weftline-cli -p weftline-provider -p weftline-ucp --features "$(features)"
	touch "$@"

install: all
	install -D -t "$$to/bin" "$(built)/weftline"
	install -D -t "$$to/lib/weftline" "$(built)/libweftline_ucp.so" "$(built)/libweftline_fi.so"
	ln -sf libweftline_ucp.so "$$to/lib/weftline/libucp.so.0"
	ln -sf libweftline_ucp.so "$$to/lib/weftline/libucp.so"
	install -D -m 644 -t "$$to/include" provider/include/fi_weftline.h
	install -D -m 644 -t "$$to/share/doc/weftline" README.md CHANGELOG.md LICENSE-*
	install -D -m 644 -t "$$to/share/doc/weftline/docs" docs/*
	cd "$$to" && install -d lib/pkgconfig share/man/man1 share/modulefiles/weftline \
		share/bash-completion/completions share/zsh/site-functions share/fish/vendor_completions.d
	umask 022 && "$(built)/weftline" manual "$$to/share/man/man1"
	umask 022 && "$(built)/weftline" completions bash >"$$to/share/bash-completion/completions/weftline"
	umask 022 && "$(built)/weftline" completions zsh >"$$to/share/zsh/site-functions/_weftline"
	umask 022 && "$(built)/weftline" completions fish >"$$to/share/fish/vendor_completions.d/weftline.fish"
	umask 022 && { printf 'prefix=%s\n' "$$prefix" | sed 's/[ #]/\\&/g'; \
		sed 's/@VERSION@/$(version)/' install/weftline.pc; } >"$$to/lib/pkgconfig/weftline.pc"
	umask 022 && { printf '#%%Module1.0\nset prefix {%s}\n' "$$prefix"; \
		cat install/modulefile; } >"$$to/share/modulefiles/weftline/$(version)"
