VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
TARGET := $(or $(CARGO_TARGET_DIR),target)
export CARDINAL_TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/cardinal
IMAGE ?= localhost/cardinal:$(VERSION)
ARCHIVE := $(TARGET)/cardinal-image.tar
QUICK_ARCHIVE := $(TARGET)/cardinal-quick-image.tar

COMMA := ,
# Makes cargo run a test or benchmark binary inside a fresh cluster of this name, with this image, and through any script.
in_cluster = --config "target.'cfg(all())'.runner = ['scripts/with-cluster', '$(1)', '$(2)'$(if $(3),$(COMMA) '$(3)')]"

BENCH := CARDINAL_PROGRAM=$(abspath $(TARGET))/dist/cardinal cargo bench --locked --bench cardinal
LOCAL_SECTIONS := speed memory proxy growth storage replicas interfaces tokenizer trees commands containers
CLUSTER_SECTIONS := installed fleet fleet-growth floor-growth idle bill pods
SECTIONS := $(LOCAL_SECTIONS) $(CLUSTER_SECTIONS)
KAGENT := --kagent-runtime=$(KAGENT_RUNTIME) --kagent-controller=$(KAGENT_CONTROLLER) --kagent-crds=$(KAGENT_CRDS)
PEERS := $(KAGENT) --tensorzero=$(TENSORZERO) --valkey=$(VALKEY)

.NOTPARALLEL:
.PHONY: help demo demo-down test interop audit lint bench bench-arguments conformance image quick-image generate tools can-host

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1\t\2/p' Makefile | expand -t 18

demo: can-host tools quick-image ## Show agents on a throwaway cluster with a small real model
	@scripts/demo $(QUICK_ARCHIVE)

demo-down: ## Remove the demo's cluster
	scripts/cluster down

test: can-host lint quick-image ## Run the linters and every test, the cluster's included
	@scripts/install-tools --tests
	@scripts/earlier-release
	cargo test --locked
	cargo test --locked --test system $(call in_cluster,test,$(QUICK_ARCHIVE),$(if $(ONLY),,scripts/two-lanes)) -- --ignored --skip disruptive --skip interop $(ONLY)
	cargo test --locked --test system $(call in_cluster,test,$(QUICK_ARCHIVE)) -- --ignored --test-threads 1 --nocapture $(or $(ONLY:%=disruptive::%),disruptive)

interop: ## Run against other people's frameworks, tool servers and gateways
	@scripts/install-tools --partners
	cargo test --locked --test system --config "target.'cfg(all())'.runner = 'scripts/with-loopback'" -- --ignored interop::$(ONLY)

audit: can-host tools image ## Run 100,000 tasks through 200 faults, and compare the books with the bill
	AUDIT_TASKS=$(or $(TASKS),100000) AUDIT_FAULTS=$(or $(FAULTS),200) AUDIT_SEED=$(or $(SEED),1) \
		cargo test --locked --release --test system $(call in_cluster,audit,$(ARCHIVE)) -- \
		--include-ignored --nocapture --test-threads 1 disruptive::audit storage::the_file_levels_off

lint: tools ## Run the linters
	scripts/lint

bench: bench-arguments can-host tools image ## Measure speed and memory; see docs/benchmarks.md for ONLY and the peers' paths
	@set -e; ulimit -n 20000; export CARDINAL_IMAGE=$(ARCHIVE); \
	for section in $(filter $(or $(ONLY),%),$(LOCAL_SECTIONS)); do \
		$(BENCH) -- $$section $(PEERS); done; \
	for section in $(filter $(or $(ONLY),%),$(CLUSTER_SECTIONS)); do \
		$(BENCH) $(call in_cluster,bench,$(ARCHIVE)) -- $$section $(PEERS); done

bench-arguments:
	$(foreach name,$(filter-out $(SECTIONS),$(ONLY)),$(error there is no section "$(name)"; ONLY takes: $(SECTIONS)))
	$(foreach name,KAGENT_RUNTIME KAGENT_CONTROLLER KAGENT_CRDS TENSORZERO VALKEY,$(if $($(name)),\
		$(if $(wildcard $($(name))),,$(error $(name) names $($(name)), which does not exist)),\
		$(info $(name) is not set, so the figures that need it are left blank.)))

conformance: ## Run the A2A compatibility kit; KIT is its folder, with its .venv
	cargo test --locked --bench cardinal -- conformance $(KIT)

image: ## Build the image as an archive, with no Docker; IMAGE names it
	scripts/build --profile dist
	scripts/image $(IMAGE) $(ARCHIVE) $(TARGET)/dist/cardinal
	@echo "$(IMAGE) is in $(ARCHIVE)"

quick-image:
	scripts/build --release --config profile.release.package.cardinal.opt-level=0
	GZIP_LEVEL=1 scripts/image localhost/cardinal:$(VERSION) $(QUICK_ARCHIVE) $(TARGET)/release/cardinal

generate: ## Rewrite the CRDs and snapshots from the Rust types
	UPDATE_GENERATED=1 cargo test --locked --test system generated

tools:
	@scripts/install-tools

can-host:
	@scripts/cluster check
