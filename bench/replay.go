package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/workload"
)

// router is what one simulated Caddy knows.
type router struct {
	*workload.Simulation
	servers []*prompt.Server
	// sent is what SGLang's router keeps of each server's prompts.
	sent [gpus]blockCache
}

func newPromptServers(n int) (servers []*prompt.Server) {
	for range n {
		servers = append(servers, new(prompt.Server))
	}
	return servers
}

type llmRule struct {
	name   string
	bound  balance.Rule
	choose func(c *router, r *llmRequest, attempt *balance.Request) balance.Choice
}

var (
	byConversation = llmRule{"conversation, headroom 2", balance.Rule{Factor: 1.25, Headroom: 2, Replicas: 1}, func(c *router, _ *llmRequest, attempt *balance.Request) balance.Choice {
		// In these traces, a prompt's key and a conversation's tell the same requests apart.
		return c.Pick(attempt)
	}}
	byPrompt = llmRule{"prompt", balance.DefaultRule(), func(c *router, r *llmRequest, attempt *balance.Request) balance.Choice {
		return prompt.Pick(c.Balancer, c.servers, r.prompt, attempt)
	}}
	llmRules = []llmRule{byConversation, {"least in flight", balance.DefaultRule(), leastInFlight}, {"SGLang's rule", balance.DefaultRule(), sglang}, byPrompt}
)

func byLoad(a, b *workload.Backend) int { return cmp.Compare(a.Load, b.Load) }

func leastInFlight(c *router, _ *llmRequest, _ *balance.Request) balance.Choice {
	return balance.Choice{Member: slices.Index(c.Backends, slices.MinFunc(c.Backends, byLoad))}
}

// sglang takes the longest match if that is over 30% of the prompt, unless loads differ by more than 64 and 1.5 times.
func sglang(c *router, r *llmRequest, attempt *balance.Request) balance.Choice {
	choice, longest := leastInFlight(c, r, attempt), r.Input*3/10
	least, most := c.Backends[choice.Member].Load, slices.MaxFunc(c.Backends, byLoad).Load
	for server := 0; server < gpus && (most-least <= 64 || 2*most <= 3*least); server++ {
		if match := c.sent[server].cachedTokens(r); match > longest {
			choice.Member, longest = server, match
		}
	}
	c.sent[choice.Member].size = cacheBlocks
	c.sent[choice.Member].use(r)
	return choice
}

// replay sends each request to a random one of some Caddys that share nothing. Each seed gives other hashes and other draws.
func (t *trace) replay(rule llmRule, load float64, caddys int, seed uint64, score *firstTokens) {
	type reading struct {
		until time.Duration
		// end is when its last token is written.
		end time.Duration
		job *prompt.Job
	}
	var routers []*router
	for range caddys {
		routers = append(routers, &router{Simulation: workload.NewSimulation(rule.bound, 1, slices.Repeat([]float64{1}, gpus)...), servers: newPromptServers(gpus)})
	}
	var unread []reading
	servers, random := newGPUs(), rand.New(rand.NewPCG(seed, 1))
	for i, r := range t.requests {
		now, c := t.arrival(i, load), routers[random.IntN(caddys)]
		c.Advance(now)
		unread = slices.DeleteFunc(unread, func(r reading) bool {
			if r.until <= now {
				r.job.Read()
			}
			if r.end <= now {
				r.job.End()
			}
			return r.end <= now
		})
		attempt := c.Request(r.prompt.Key + strconv.FormatUint(seed, 10))
		choice := rule.choose(c, r, attempt)
		first, last, cached := servers[choice.Member].admit(r, now)
		c.Carry(attempt, choice, last)
		unread = append(unread, reading{first, last, new(c.servers[choice.Member].Start(r.prompt, ""))})
		score.add(i, first-now, cached)
	}
}

func (t *trace) score(rule llmRule, load float64, caddys int) *firstTokens {
	score := &firstTokens{of: t}
	for seed := range uint64(5) {
		t.replay(rule, load, caddys, seed, score)
	}
	return score
}

func replayTraces(s settings) error {
	chats, err := loadTrace(s.chats, true)
	documents, documentsErr := loadTrace(s.documents, false)
	if err := errors.Join(err, documentsErr); err != nil {
		return err
	}
	rows := [][]string{{"trace, load, Caddys"}}
	for _, rule := range llmRules {
		rows[0] = append(rows[0], rule.name)
	}
	rows[0] = append(rows[0], "ceiling")
	for _, c := range []struct {
		*trace
		load   float64
		caddys int
	}{{chats, 0.7, 1}, {chats, 0.9, 1}, {chats, 0.7, 3}, {chats, 0.9, 3}, {documents, 0.5, 1}} {
		row := []string{fmt.Sprintf("%s, %.0f%%, %d", map[bool]string{true: "chats", false: "documents"}[c.chats], 100*c.load, c.caddys)}
		for _, rule := range llmRules {
			row = append(row, c.score(rule, c.load, c.caddys).String())
		}
		rows = append(rows, append(row, percent(c.ceiling)))
	}
	printTable("Simulated, on "+when(s.chats == "" || s.documents == "", "made-up ")+"traces: mean time to the first token, and tokens from cache", rows)

	progress.Print("trace: through a real Caddy")
	score, err := chats.replayThroughCaddy(s, 0.7)
	if err == nil {
		fmt.Printf("\nThe first row through a real Caddy with prompt, and mock servers that run %d times as fast: %s\n", speedUp, score)
	}
	return err
}

// speedUp also multiplies the time that Caddy and the machine add.
const speedUp = 5

func (t *trace) replayThroughCaddy(s settings, load float64) (*firstTokens, error) {
	var mu sync.Mutex
	var addresses []string
	start := time.Now().Add(3 * time.Second)
	for _, g := range newGPUs() {
		server := &rig.Server{Address: rig.FreeAddress(), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method != http.MethodPost {
				http.NotFound(w, r)
				return
			}
			_, _ = io.Copy(io.Discard, r.Body)
			number, _ := strconv.Atoi(r.Header.Get("X-Request"))
			mu.Lock()
			first, last, cached := g.admit(t.requests[number], speedUp*time.Since(start))
			mu.Unlock()
			w.Header().Set("Content-Type", "text/event-stream")
			w.Header().Set("Cached-Tokens", strconv.Itoa(cached))
			for _, at := range []time.Duration{first, last} {
				_ = http.NewResponseController(w).Flush()
				time.Sleep(time.Until(start.Add(at / speedUp)))
				_, _ = io.WriteString(w, "data: {}\n\n")
			}
		})}
		if err := server.Start(); err != nil {
			return nil, err
		}
		defer server.Kill()
		addresses = append(addresses, server.Address)
	}
	caddy, err := startCaddy(s, fmt.Sprintf("reverse_proxy %s {\nlb_policy %s\n}", strings.Join(addresses, " "), promptPolicy))
	if err != nil {
		return nil, err
	}
	defer caddy.Stop()
	score, client := &firstTokens{of: t}, rig.NewClient()
	var requests sync.WaitGroup
	for i, r := range t.requests {
		request, _ := http.NewRequest(http.MethodPost, "http://"+caddy.Site, bytes.NewReader(t.body(r)))
		request.Header.Set("X-Request", strconv.Itoa(i))
		time.Sleep(time.Until(start.Add(t.arrival(i, load) / speedUp)))
		requests.Go(func() {
			wait, cached, failure := firstToken(client, request)
			mu.Lock()
			defer mu.Unlock()
			err = cmp.Or(err, failure)
			score.add(i, speedUp*wait, cached)
		})
	}
	requests.Wait()
	return score, err
}

func firstToken(client *http.Client, request *http.Request) (wait time.Duration, cachedTokens int, err error) {
	sent := time.Now()
	response, err := client.Do(request)
	if err != nil {
		return 0, 0, err
	}
	defer func() { _ = response.Body.Close() }()
	_, err = io.ReadFull(response.Body, make([]byte, 1))
	wait = time.Since(sent)
	_, _ = io.Copy(io.Discard, response.Body)
	cachedTokens, unanswered := strconv.Atoi(response.Header.Get("Cached-Tokens"))
	return wait, cachedTokens, cmp.Or(err, unanswered)
}
