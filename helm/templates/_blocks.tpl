{{/* An IPv4 block's first address and the one after its last, as numbers. */}}
{{- define "shadowloop.span" -}}
{{- $parts := splitList "/" . -}}
{{- $address := 0 -}}
{{- range splitList "." (first $parts) }}{{ $address = add (mul $address 256) (atoi .) }}{{ end -}}
{{- $size := 1 -}}
{{- range until (int (sub 32 (atoi (last $parts)))) }}{{ $size = mul $size 2 }}{{ end -}}
{{- $start := sub $address (mod $address $size) -}}
{{- printf "%d %d" $start (add $start $size) -}}
{{- end }}

{{/*
A cidr as an ipBlock without the addresses at which clouds hand out a node's credentials.
Kubernetes takes only exceptions that lie strictly inside the block, so each is tested.
*/}}
{{- define "shadowloop.ipBlock" -}}
{{- $cidr := . -}}
{{- $except := list -}}
{{- if eq $cidr "public" -}}
  {{- $cidr = "0.0.0.0/0" -}}
  {{- $except = list "10.0.0.0/8" "100.64.0.0/10" "168.63.129.16/32" "169.254.0.0/16" "172.16.0.0/12" "192.168.0.0/16" -}}
{{- else if eq $cidr "::/0" -}}
  {{- $except = list "fc00::/7" "fe80::/10" -}}
{{- else if contains ":" $cidr -}}
  {{- if or (not (regexMatch "^[23][0-9a-f]{3}:" $cidr)) (lt (splitList "/" $cidr | last | atoi) 3) -}}
    {{- fail (printf "networkPolicy: %s could hold a cloud's metadata address; give ::/0, a block within 2000::/3, or a namespace" $cidr) -}}
  {{- end -}}
{{- else -}}
  {{- $block := include "shadowloop.span" $cidr | splitList " " -}}
  {{- /* Most clouds' metadata with AWS's container credentials; Alibaba's; Azure's host agent. */ -}}
  {{- range list "169.254.168.0/22" "100.100.100.200/32" "168.63.129.16/32" -}}
    {{- $closed := include "shadowloop.span" . | splitList " " -}}
    {{- $fromStart := sub (first $closed) (first $block) -}}
    {{- $toEnd := sub (last $block) (last $closed) -}}
    {{- if and (le $fromStart 0) (le $toEnd 0) -}}
      {{- fail (printf "networkPolicy: %s is a cloud's metadata address, which shadow workers may not reach" $cidr) -}}
    {{- else if and (ge $fromStart 0) (ge $toEnd 0) -}}
      {{- $except = append $except . -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
cidr: {{ quote $cidr }}
{{- with $except }}
except: {{ toJson . }}
{{- end }}
{{- end }}
