package redisstore

import (
	"errors"
	"fmt"
	"strings"
	"testing"
)

func TestURLs(t *testing.T) {
	for text, want := range map[string]string{
		"redis://host":                       "[host:6379] : 0  false",
		"REDIS://[::1]":                      "[[::1]:6379] : 0  false",
		"redis://secret@[::1]:1/":            "[[::1]:1] :secret 0  false",
		"valkeys://u:p%2Fw@d@host:1/3":       "[host:1] u:p/w@d 3  true",
		"redis+sentinel://:p@a,[::1]:2/main": "[a:26379 [::1]:2] :p 0 main false",
		"rediss+sentinel://a:1/main/4":       "[a:1] : 4 main true",
		"valkey+cluster://a:1,b:2":           "[a:1 b:2] : 0  false",
		"unix:///run/redis.sock":             "[/run/redis.sock] : 0  false",
		"unix://u:p@/run/redis.sock":         "[/run/redis.sock] u:p 0  false",
	} {
		o, err := Server{URL: text}.options()
		if got := fmt.Sprintf("%v %s:%s %d %s %v", o.InitAddress, o.Username, o.Password, o.SelectDB, o.Sentinel.MasterSet, o.TLSConfig != nil); err != nil || got != want {
			t.Errorf("%s gave %s, %v", text, got, err)
		}
	}
	for _, text := range []string{
		"", "host:6379", "http://host", "redis://", "redis://:s3cret@a,b", "redis://:s3cret/x@host", "redis://:s3cret%@host", "redis://host/x", "redis://host/-1",
		"redis://host?db=1", "redis://host:port", "redis+sentinel://:s3cret@a", "redis+cluster://a/1", "redis+cluster://a,", "unix://",
		"redis://host?sentinel_password=s3cret", "redis+sentinel://a/main?", "redis+sentinel://a/main?sentinel_username=s3cret",
		"redis+sentinel://a/main?sentinel_password=s3cret&x", "redis+sentinel://a/main?sentinel_password=s3cret%",
	} {
		if err := (Server{URL: text}).CheckURL(); err == nil || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%s gave %v", text, err)
		}
	}
}

func TestTLSFilesAreChecked(t *testing.T) {
	for server, want := range map[Server]string{
		{URL: "redis://host", CA: "ca.pem"}:                   "rediss",
		{URL: "rediss://host", CA: "missing.pem"}:             "tls_ca",
		{URL: "rediss://host", CA: "server.go"}:               "has no certificate",
		{URL: "rediss://host", Certificate: "a", Key: "none"}: "tls_client",
	} {
		if err := server.Check(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v gave %v", server, err)
		}
	}
}

func TestSentinelsHaveALoginOfTheirOwnOrTheServers(t *testing.T) {
	for query, want := range map[string]string{
		"":                                "u:s3cret",
		"?sentinel_password=s3cret+%26=2": ":s3cret+&=2",
		"/2?sentinel_password=0ther&sentinel_username=watcher": "watcher:0ther",
	} {
		server := Server{URL: "redis+sentinel://u:s3cret@a/main" + query}
		o, err := server.options()
		if got := o.Sentinel.Username + ":" + o.Sentinel.Password; err != nil || got != want || o.Password != "s3cret" || o.Sentinel.MasterSet != "main" {
			t.Errorf("%q gave %s, %v", query, got, err)
		}
		if err := server.explain(errors.New(o.Sentinel.Password)); err.Error() != "[password]" {
			t.Errorf("an error says %q", err)
		}
	}
}

func TestWhatAServerSaysOfItsMemory(t *testing.T) {
	var e evictions
	for _, step := range []struct {
		info    string
		evicted uint64
		warns   bool
	}{
		{"", 0, false},
		{"maxmemory:0 maxmemory_policy:volatile-lru evicted_keys:7", 0, false},
		{"maxmemory_policy:volatile-lru evicted_keys:9", 2, true},
		{"maxmemory_policy:volatile-lru evicted_keys:0", 2, true},
		{"maxmemory:100 maxmemory_policy:noeviction evicted_keys:0", 2, false},
		{"evicted_keys:1", 3, true},
	} {
		e.noteMemory(strings.ReplaceAll(step.info, " ", "\r\n"))
		if e.evicted != step.evicted || (e.warning != "") != step.warns {
			t.Errorf("after %q: %d evicted, and the warning %q", step.info, e.evicted, e.warning)
		}
	}
}
