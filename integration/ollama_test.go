package integration

import (
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// ollama runs Ollama's servers and its CLI, with one folder of models.
type ollama struct {
	t             *testing.T
	program, home string
}

func newOllama(t *testing.T) ollama {
	return ollama{t: t, program: need(t, "ollama"), home: t.TempDir()}
}

// command gives Ollama a proxy on a closed port. The CLI has a server pull any model that it cannot find, and that must reach no registry.
func (o ollama) command(address string, args ...string) *exec.Cmd {
	cmd := exec.Command(o.program, args...)
	cmd.Dir = o.home
	closed := "http://" + rig.FreeAddress()
	cmd.Env = append(os.Environ(), "HOME="+o.home, "OLLAMA_HOST="+address, "OLLAMA_NO_CLOUD=1", "OLLAMA_MAX_LOADED_MODELS=1", "OLLAMA_NOPRUNE=1",
		"OLLAMA_CONTEXT_LENGTH=512", "HTTPS_PROXY="+closed, "HTTP_PROXY="+closed, "NO_PROXY=127.0.0.1", "no_proxy=127.0.0.1")
	return cmd
}

func (o ollama) serve() *rig.Process {
	address := rig.FreeAddress()
	return run(o.t, o.command(address, "serve"), address)
}

// cli runs a command that has to succeed, and returns its output.
func (o ollama) cli(address string, args ...string) string {
	o.t.Helper()
	output, err := o.command(address, args...).CombinedOutput()
	if err != nil {
		o.t.Fatalf("ollama %s: %v: %s", strings.Join(args, " "), err, output)
	}
	return string(output)
}

func (o ollama) create(address, model string) {
	var seed uint64
	for _, letter := range model {
		seed = 31*seed + uint64(letter)
	}
	must(o.t, rig.WriteModel(filepath.Join(o.home, model+".gguf"), seed))
	modelfile := "FROM ./" + model + ".gguf\nPARAMETER num_thread 1\nPARAMETER num_predict 2\n"
	must(o.t, os.WriteFile(filepath.Join(o.home, "Modelfile"), []byte(modelfile), 0o600))
	o.cli(address, "create", model)
}

func TestRealOllamaCLI(t *testing.T) {
	needApps(t)
	var servers []*rig.Process
	var addresses []string
	var o ollama
	for _, model := range []string{"shared", "shared", "single"} {
		o = newOllama(t)
		server := o.serve()
		o.create(server.Address, model)
		servers, addresses = append(servers, server), append(addresses, server.Address)
	}
	p := startProxy(t, recipe(t, llmPage, "Ollama", "caddyfile", addresses))

	for range 12 {
		o.cli(p.Site, "run", "single", "Hello")
		wantIn(t, o.cli(p.Site, "show", "single"), "llama")
	}
	for _, address := range addresses[:2] {
		o.cli(address, "run", "shared", "Hello")
	}
	wantIn(t, o.cli(p.Site, "ps"), "shared:latest", "single:latest")
	o.cli(p.Site, "stop", "shared")
	for _, address := range addresses[:2] {
		eventually(t, "the model is unloaded", func() bool { return !strings.Contains(o.cli(address, "ps"), "shared") })
	}

	// The refusal must also reach a client that is still uploading.
	must(t, os.Truncate(filepath.Join(o.home, "single.gguf"), 64<<20))
	for _, command := range []string{"rm shared", "cp shared copy", "create made", "push 127.0.0.1/me/shared", "pull other", "run other Hello"} {
		output, err := o.command(p.Site, strings.Fields(command)...).CombinedOutput()
		if err == nil || !strings.Contains(string(output), "Run it on the server itself") {
			t.Errorf("ollama %s: %v: %s", command, err, output)
		}
	}
	for _, server := range servers {
		if list := o.cli(server.Address, "list"); strings.Count(list, ":latest") != 1 {
			t.Errorf("a server now has %s", list)
		}
		if strings.Contains(server.Output(), "/api/pull") {
			t.Error("a server was asked for a download")
		}
	}

	// The recipe's header_up is what lets a client use a name that is not Ollama's own.
	statusByName := func() int {
		request, _ := http.NewRequest(http.MethodPost, "http://"+p.Site+"/api/show", strings.NewReader(`{"model": "single"}`))
		request.Host = "llm.example.com"
		response, err := p.client.Do(request)
		must(t, err)
		_, _ = io.Copy(io.Discard, response.Body)
		must(t, response.Body.Close())
		return response.StatusCode
	}
	if status := statusByName(); status != http.StatusOK {
		t.Errorf("under a public name, the status is %d", status)
	}
	p.reload(llmSite(t, addresses))
	if status := statusByName(); status != http.StatusForbidden {
		t.Errorf("without header_up the status is %d, so the guide need not ask for it", status)
	}
}
