package integration

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func startLlamas(t *testing.T, options ...[]string) (servers []*rig.Process, p *proxy) {
	needApps(t)
	program, model := need(t, "llama-server"), filepath.Join(t.TempDir(), "tiny.gguf")
	must(t, rig.WriteModel(model, 1))
	var addresses []string
	for _, own := range options {
		server, err := rig.StartLlama(program, model, own...)
		must(t, err)
		t.Cleanup(server.Kill)
		servers, addresses = append(servers, server), append(addresses, server.Address)
	}
	return servers, startLLMProxy(t, addresses)
}

// startLLMProxy runs the guide's config, with a header that names the backend.
func startLLMProxy(t *testing.T, addresses []string) *proxy {
	return startProxy(t, llmSite(t, addresses))
}

func llmSite(t *testing.T, addresses []string) string {
	return replaced(t, recipe(t, llmPage, "LLM servers", "caddyfile", addresses), "lb_policy", "header_down Backend {upstream_hostport}\nlb_policy")
}

// chat is for any goroutine.
func (p *proxy) chat(model, text string, tokens int, key string) rig.Reply {
	body := fmt.Sprintf(`{"model": %q, "stream": true, "max_tokens": %d, "messages": [{"role": "user", "content": %q}]}`, model, tokens, text)
	request, _ := http.NewRequest(http.MethodPost, "http://"+p.Site+"/v1/chat/completions", strings.NewReader(body))
	request.Header.Set("Authorization", "Bearer "+key)
	request.Header.Set("Content-Type", "application/json")
	reply, err := rig.Fetch(p.client, request)
	if err != nil || reply.Status != http.StatusOK || !strings.Contains(reply.Body, "[DONE]") {
		p.t.Errorf("a chat with %s got %d, %v: %.200s", model, reply.Status, err, reply.Body)
	}
	return reply
}

func TestRealLlamaServersFailNoChat(t *testing.T) {
	servers, p := startLlamas(t, nil, nil)
	for i := range 600 {
		p.chat("any", fmt.Sprint("chat ", i), 2, "")
	}
	atOnce(40, func(i int) { p.chat("any", fmt.Sprint("batch ", i), 50, "") })
	if status := p.status(); status.Members[0].Prompts.Slots != 2 || status.Queue.Waits == 0 || status.Requests.Total != 640 {
		t.Errorf("%+v, with %+v and %+v", status.Members[0].Prompts, status.Queue, status.Requests)
	}
	t.Logf("errors: %+v and %+v", p.status().Members[0].Errors, p.status().Members[1].Errors)
	servers[0].Kill()
	atOnce(8, func(i int) { p.chat("any", fmt.Sprint("later ", i), 2, "") })
}

func TestRealLlamaServersWithModelsAndKeys(t *testing.T) {
	const key = "the-s3cret-api-key"
	serving := func(model string, more ...string) []string { return append(more, "--alias", model, "--api-key", key) }
	servers, p := startLlamas(t, serving("small"), serving("small"), serving("large"), serving("embed", "--embeddings", "--pooling", "mean"))
	for i := range 64 {
		model := []string{"small", "large"}[i%2]
		wantIn(t, p.chat(model, fmt.Sprint("chat ", i), 2, key).Body, `"model":"`+model+`"`)
	}
	output, err := node(t, "apps/models.js", "http://"+p.Site, key).CombinedOutput()
	must(t, err)
	wantIn(t, string(output), "models: embed large small", "embeddings: 8")
	wantIn(t, p.metrics(), `member_model_info{model="large",ring="default",upstream="`+servers[2].Address, "member_slots", "queue_waits_total")
	if strings.Contains(p.Output()+p.ring("status", "--json"), key) {
		t.Error("the key is in the log or in status")
	}
}

// startOllamas starts three servers that each have three models, and hold one at a time.
func startOllamas(t *testing.T, models []string) (servers []*rig.Process, addresses []string) {
	o := newOllama(t)
	for range 3 {
		server := o.serve()
		servers, addresses = append(servers, server), append(addresses, server.Address)
	}
	for _, model := range models {
		o.create(addresses[0], model)
	}
	return servers, addresses
}

func TestRealOllamaSeldomLoadsAModel(t *testing.T) {
	needApps(t)
	models, loads := []string{"red", "green", "blue"}, map[string]int{}
	for _, policy := range []string{"consistent_ring prompt", "round_robin"} {
		servers, addresses := startOllamas(t, models)
		p := startProxy(t, replaced(t, recipe(t, llmPage, "LLM servers", "caddyfile", addresses), "consistent_ring prompt", policy))
		random := rand.New(rand.NewPCG(1, 1))
		var asked []string
		for range 30 {
			asked = append(asked, models[random.IntN(3)])
		}
		output, err := node(t, append([]string{"apps/models.js", "http://" + p.Site, "ollama"}, asked...)...).CombinedOutput()
		if err != nil {
			t.Fatalf("%v: %s\n%s", err, output, servers[0].Output())
		}
		wantIn(t, string(output), "models: blue:latest green:latest red:latest", "chats: 30")
		for _, server := range servers {
			loads[policy] += strings.Count(server.Output(), "llama runner started")
			server.Stop()
		}
	}
	t.Logf("lines about a started runner: %v", loads)
	if ours := loads["consistent_ring prompt"]; ours == 0 || 2*ours > loads["round_robin"] {
		t.Errorf("%v", loads)
	}
}
