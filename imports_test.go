package consistentring_test

import (
	"go/build"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const modulePrefix = "github.com/caddyconsistentring/caddy-consistent-ring/"

var (
	coreFolders    = []string{"internal/proxy", "internal/route", "internal/cluster", "internal/caddyhost"}
	featureFolders = []string{"internal/session", "internal/browser", "internal/deploy", "internal/llm", "internal/copies"}
)

func TestTheCoreImportsNoFeature(t *testing.T) {
	for _, core := range coreFolders {
		for _, feature := range featureFolders {
			if chain := importChain(t, core, feature); chain != nil {
				t.Errorf("the core imports a feature: %s", strings.Join(chain, " -> "))
			}
		}
	}
}

func TestOnlyTheBrowserSourceImportsAnotherFeature(t *testing.T) {
	for _, from := range featureFolders {
		for _, to := range featureFolders {
			if from == to {
				continue
			}
			chain := importChain(t, from, to)
			isExpected := from == "internal/browser" && to == "internal/session"
			if chain != nil && !isExpected {
				t.Errorf("one feature imports another: %s", strings.Join(chain, " -> "))
			}
			if chain == nil && isExpected {
				t.Errorf("the import of %s by %s was not found, so this test may miss others", to, from)
			}
		}
	}
}

// importChain returns a shortest chain of imports from a package under one folder to a package under another, or nil.
// The imports of tests do not count.
func importChain(t *testing.T, from, to string) []string {
	t.Helper()
	var chains [][]string
	seen := map[string]bool{}
	for _, start := range foldersUnder(t, from) {
		chains = append(chains, []string{start})
	}
	for ; len(chains) > 0; chains = chains[1:] {
		chain := chains[0]
		last := chain[len(chain)-1]
		if strings.HasPrefix(last+"/", to+"/") {
			return chain
		}
		for _, next := range importsOf(t, last) {
			if !seen[next] {
				seen[next] = true
				chains = append(chains, append(slices.Clip(chain), next))
			}
		}
	}
	return nil
}

// foldersUnder returns the folders of all packages under one, including its own.
func foldersUnder(t *testing.T, root string) (folders []string) {
	t.Helper()
	err := filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		folder := filepath.ToSlash(filepath.Dir(path))
		if filepath.Ext(path) == ".go" && !slices.Contains(folders, folder) {
			folders = append(folders, folder)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return folders
}

// importsOf returns the folders of this module's packages that one package imports.
func importsOf(t *testing.T, folder string) (folders []string) {
	t.Helper()
	found, err := build.ImportDir(folder, 0)
	if err != nil {
		t.Fatal(err)
	}
	for _, path := range found.Imports {
		if own, isOurs := strings.CutPrefix(path, modulePrefix); isOurs {
			folders = append(folders, own)
		}
	}
	return folders
}
