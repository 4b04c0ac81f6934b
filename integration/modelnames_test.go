package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// wantEmbeddings sends ten calls, which must all get a status. It returns the last reply.
func (p *proxy) wantEmbeddings(model string, status int) (reply rig.Reply) {
	p.t.Helper()
	for i := range 10 {
		reply = p.embed("application/json", fmt.Sprintf(`{"input": "text %d", "model": %q}`, i, model))
		if reply.Status != status {
			p.t.Fatalf("%s got %d, want %d: %.200s", model, reply.Status, status, reply.Body)
		}
	}
	return reply
}

func (p *proxy) embed(contentType, body string) rig.Reply {
	request, _ := http.NewRequest(http.MethodPost, "http://"+p.Site+"/v1/embeddings", strings.NewReader(body))
	request.Header.Set("Content-Type", contentType)
	reply, err := rig.Fetch(p.client, request)
	must(p.t, err)
	return reply
}

func TestRealLlamaServersNeverAnswerForAnotherModel(t *testing.T) {
	embedding := func(model string) []string { return []string{"--alias", model, "--embeddings", "--pooling", "mean"} }
	servers, p := startLlamas(t, embedding("small"), embedding("large"))
	addresses := []string{servers[0].Address, servers[1].Address}
	p.wantEmbeddings("large", http.StatusOK)
	wantIn(t, p.wantEmbeddings("lrage", http.StatusNotFound).Body, "large, small", "--alias")
	for i := range 10 {
		body := fmt.Sprintf(`{"input": "text %d", "model": "large"}`, i)
		for _, reply := range []rig.Reply{
			p.embed("application/json", "\xef\xbb\xbf"+body),
			p.embed("application/octet-stream", body),
			p.get("/props?model=large"),
		} {
			if from := reply.Header.Get("Backend"); reply.Status != http.StatusOK || from != addresses[1] {
				t.Fatalf("a call for the second server got %d from %q", reply.Status, from)
			}
		}
	}
	output, err := node(t, "apps/unknown.js", "http://"+p.Site).CombinedOutput()
	must(t, err)
	wantIn(t, string(output), "openai: 404 true", "anthropic: 404 true", "gemini: 404 true", "ollama: 404 true")

	servers[1].Kill()
	p.wantEmbeddings("large", http.StatusServiceUnavailable)
	for _, pool := range [][]string{addresses, addresses[:1]} {
		p.Stop()
		p.start(llmSite(t, pool))
		p.wantEmbeddings("large", http.StatusServiceUnavailable)
		p.wantEmbeddings("small", http.StatusOK)
		eventually(t, "the log names the server", func() bool { return strings.Contains(p.Output(), "get 503, because only "+addresses[1]) })
	}
}

func TestRealLlamaServersThatAreEqualTakeAnyNameWhileOneIsOff(t *testing.T) {
	servers, p := startLlamas(t, nil, nil)
	p.chat("gpt-4", "first", 2, "")
	eventually(t, "the lists are saved", func() bool {
		text, _ := os.ReadFile(filepath.Join(p.Dir, "caddy", "consistent_ring", "models", "default.json"))
		return strings.Contains(string(text), `"all_answered":true`)
	})
	servers[1].Kill()
	p.Stop()
	p.start(llmSite(t, []string{servers[0].Address, servers[1].Address}))
	for i := range 10 {
		p.chat("gpt-4", fmt.Sprint("chat ", i), 2, "")
	}
}

func TestRealLlamaServerTellsItsSlotsAfterAWrongKey(t *testing.T) {
	_, p := startLlamas(t, []string{"--api-key", "right", "--alias", "a"}, []string{"--api-key", "right", "--alias", "b"})
	p.wantEmbeddings("a", http.StatusUnauthorized)
	p.wantEmbeddings("typo", http.StatusUnauthorized)
	p.chat("a", "Hello", 2, "right")
	eventually(t, "the slots are known", func() bool { return p.status().Members[0].Prompts.Slots == 2 })
}

func TestRealLlamaRouterTellsItsSlotsAndLoadsNoOtherModel(t *testing.T) {
	needApps(t)
	// Without the option, the number is on no command line, and llama-server chooses four.
	for options, slots := range map[string]int{"--parallel 2": 2, "": 4} {
		folder, address := t.TempDir(), rig.FreeAddress()
		for i, model := range []string{"red", "blue"} {
			must(t, rig.WriteModel(filepath.Join(folder, model+".gguf"), uint64(i)))
		}
		host, port, _ := strings.Cut(address, ":")
		cmd := exec.Command(need(t, "llama-server"), append(strings.Fields(options), "--offline", "--host", host, "--port", port,
			"--models-dir", folder, "--threads", "1", "--ctx-size", "2048", "--chat-template", "chatml")...)
		cmd.Env = append(os.Environ(), "HOME="+t.TempDir())
		run(t, cmd, address)
		p := startLLMProxy(t, []string{address})
		eventually(t, "the slots are known", func() bool {
			p.chat("red", "Hello", 2, "")
			return p.status().Members[0].Prompts.Slots == slots
		})
		atOnce(16, func(i int) { p.chat("red", fmt.Sprint("batch ", i), 100, "") })
		if p.status().Queue.Waits == 0 {
			t.Error("no prompt has waited in Caddy")
		}
		if list := p.get("/v1/models").Body; strings.Count(list, `"value":"loaded"`) != 1 {
			t.Errorf("the models are %s", list)
		}
	}
}

func TestRealAnthropicClientPagesThroughAllModels(t *testing.T) {
	needApps(t)
	var models, addresses []string
	for i := range 25 {
		models = append(models, fmt.Sprint("m", i))
	}
	for _, own := range [][]string{models[:22], models[20:], models[:3]} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			start := slices.Index(own, r.URL.Query().Get("after_id")) + 1
			page := own[start:min(start+20, len(own))]
			w.Header().Set("Content-Type", "application/json")
			_, _ = fmt.Fprintf(w, `{"data": [{"id": "%s"}], "has_more": %t, "first_id": %q, "last_id": %q}`,
				strings.Join(page, `"}, {"id": "`), start+20 < len(own), page[0], page[len(page)-1])
		}))
		t.Cleanup(server.Close)
		addresses = append(addresses, server.Listener.Addr().String())
	}
	output, err := node(t, "apps/pages.js", "http://"+startLLMProxy(t, addresses).Site).CombinedOutput()
	must(t, err)
	all := strings.Join(models, " ") + "\n"
	wantIn(t, string(output), "by default: "+all, "by 4: "+all)
}

func TestTheGuidesSlotsReachTheRing(t *testing.T) {
	t.Parallel()
	addresses := startPool(t, 3).addresses
	p := startProxy(t, recipe(t, llmPage, "Slots", "caddyfile", addresses))
	if slots := memberOf(p.status(), addresses[2]).Prompts.Slots; slots != 1 {
		t.Errorf("the third server has %d slots", slots)
	}
}
